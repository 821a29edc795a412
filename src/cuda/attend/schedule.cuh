// Which tiles a thread block works on.
#pragma once

#include "cuda/attend/key_walk.cuh"

namespace fovea::cuda {

/// Deals the tiles out to the thread blocks, in as many rounds as it takes.
struct Schedule {
  int queries, heads, heads_per_kv;
  Division division;
  /// Of one batch entry and head; and the tiles that have the same rows.
  int row_tiles, siblings;
  /// With packed requests, a bound.
  int tiles;
  Requests requests;
  /// Causal tiles are dealt in pairs of a long and a short one, so that every thread block has as
  /// much work, and all stay on the same few heads.
  bool paired = false;
  /// The thread blocks of a team, 1 or 2, share each of its tiles' rows.
  int members = 1, teams = tiles;
  /// From this tile on, `last_teams` teams share each: the last round has too few for all.
  int first_shared = tiles, last_teams = 1;

  /// This thread block's tile in a round. Unpaired, odd rounds are dealt backwards.
  [[nodiscard]] FOVEA_INLINE unsigned tile_number(int round) const {
    const unsigned odd = round & 1;
    const unsigned team = blockIdx.x >> (members - 1);
    if (paired) return (round - odd) * teams + 2 * team + odd;
    if (round * teams >= first_shared) return round * teams + team / last_teams;
    return round * teams + (odd == 0 ? team : teams - 1 - team);
  }

  /// Cuts a round's tile down to this thread block's share, which may have no rows.
  FOVEA_INLINE void keep_own_rows(int round, Tile& tile) const {
    const unsigned shares = members * (round * teams >= first_shared ? last_teams : 1);
    const auto size = static_cast<int>(ceil_div<unsigned>(tile.rows, shares * kBlock) * kBlock);
    const int before = static_cast<int>(blockIdx.x % shares) * size;
    tile.first_row += before;
    tile.rows = min(tile.rows - before, size);
  }

  [[nodiscard]] FOVEA_INLINE bool has_tile(int round) const {
    const unsigned number = tile_number(round);
    return number < tiles &&
           (!requests.exist() || requests.owners[number / siblings] != Requests::kNoOwner);
  }

  /// A head's tiles are neighbours, so that they share its keys in L2; the last rows come first.
  /// Only the first rows may leave whole blocks of a tile empty: they see the fewest causal keys.
  [[nodiscard]] FOVEA_INLINE Tile tile(int round) const {
    unsigned number = tile_number(round);
    const unsigned position = number / siblings;
    const int batch =
        requests.exist() ? requests.owners[position] : static_cast<int>(position / row_tiles);
    const Request request =
        requests.exist() ? requests.at[batch] : Request{0, queries, batch * row_tiles, row_tiles};
    number -= request.first_tile * siblings;
    const auto digit = [&](unsigned base) {
      const unsigned last = number % base;
      number /= base;
      return static_cast<int>(last);
    };
    int from_end = digit(request.tiles);
    if (paired) from_end = from_end % 2 == 0 ? from_end / 2 : request.tiles - 1 - from_end / 2;
    const auto slice = static_cast<std::int16_t>(digit(division.slices));
    const auto split = static_cast<std::int16_t>(digit(division.splits));
    const int end = detail::round_up(request.queries, kBlock) - from_end * division.tile_rows;
    const int first_row = max(end - division.tile_rows, 0);
    return {.batch = batch,
            .head = static_cast<int>(number),
            .kv_head = static_cast<int>(number / heads_per_kv),
            .first_row = first_row,
            .rows = min(end, request.queries) - first_row,
            .slice = slice,
            .split = split,
            .origin = request.origin,
            .queries = request.queries};
  }
};

}  // namespace fovea::cuda

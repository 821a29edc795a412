// Which tiles a thread block works on.
#pragma once

#include "cuda/attend/key_walk.hpp"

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
  /// Whether routed tiles are dealt from a head's last, where causal ones are longest.
  bool backwards = false;
  /// A cluster is 1 or 2 thread blocks, which share the rows of each of its tiles.
  int cluster_size = 1, clusters = tiles;
  /// From this tile on, `last_sharers` clusters share each: the last round has too few for all.
  int first_shared = tiles, last_sharers = 1;
  /// If more than 1, the grid has a row of thread blocks for each round, and each takes one tile.
  int waves = 1;

  /// The tile of thread block `block` in a round. Unpaired, odd rounds are dealt backwards.
  [[nodiscard]] FOVEA_INLINE unsigned tile_number(unsigned block, int round) const {
    const unsigned odd = round & 1;
    const unsigned cluster = block >> (cluster_size - 1);
    if (paired) return (round - odd) * clusters + 2 * cluster + odd;
    if (round * clusters >= first_shared) return round * clusters + cluster / last_sharers;
    return round * clusters + (odd == 0 ? cluster : clusters - 1 - cluster);
  }

  /// Cuts a round's tile down to the thread block's share, which may have no rows.
  FOVEA_INLINE void keep_own_rows(unsigned block, int round, Tile& tile) const {
    const unsigned shares = cluster_size * (round * clusters >= first_shared ? last_sharers : 1);
    const auto size = static_cast<int>(ceil_div<unsigned>(tile.rows, shares * kBlock) * kBlock);
    const int before = static_cast<int>(block % shares) * size;
    tile.first_row += before;
    tile.rows = min(tile.rows - before, size);
  }

  [[nodiscard]] FOVEA_INLINE bool has_tile(unsigned block, int round) const {
    const unsigned number = tile_number(block, round);
    return number < tiles &&
           (!requests.exist() || requests.owners[number / siblings] != Requests::kNoOwner);
  }

  /// A head's tiles are neighbours, so that they share its keys in L2; the last rows come first.
  /// Only the first rows may leave whole blocks of a tile empty: they see the fewest causal keys.
  /// A kernel whose tiles never have several heads saves time by saying so.
  template <bool Shared = true>
  [[nodiscard]] FOVEA_INLINE Tile tile(unsigned block, int round) const {
    unsigned number = tile_number(block, round);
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
    const bool shared = Shared && division.tile_heads > 1;
    if (shared) number *= division.tile_heads;
    const int end = (shared ? detail::round_up(request.queries, kWarpRows)
                            : detail::round_up(request.queries, kBlock) - division.rows_after) -
                    from_end * division.tile_rows;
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

  /// Tiles that share routes are counted from the first query, as the routes' blocks are.
  [[nodiscard]] FOVEA_INLINE Tile routed_tile(unsigned number) const {
    const unsigned flat_head = number / row_tiles;
    const auto index = static_cast<int>(number % row_tiles);
    const int first_row = (backwards ? row_tiles - 1 - index : index) * division.tile_rows;
    const unsigned head = flat_head % heads;
    return {.batch = static_cast<int>(flat_head / heads),
            .head = static_cast<int>(head),
            .kv_head = static_cast<int>(head / heads_per_kv),
            .first_row = first_row,
            .rows = min(queries - first_row, division.tile_rows),
            .slice = 0,
            .split = 0,
            .origin = 0,
            .queries = queries};
  }
};

/// One round, with a thread block for each tile.
inline Schedule schedule_of(const detail::Problem& problem, const Division& division,
                            const Requests& requests) {
  const int queries = static_cast<int>(problem.q.tokens);
  const int heads = static_cast<int>(problem.q.heads);
  const int own = queries - division.rows_before - division.rows_after;
  return {.queries = queries,
          .heads = heads,
          .heads_per_kv = static_cast<int>(heads / problem.kv.heads),
          .division = division,
          .row_tiles = ceil_div(own, division.tile_rows),
          .siblings = heads / division.tile_heads * division.slices * division.splits,
          .tiles = static_cast<int>(division.tiles(problem)),
          .requests = requests};
}

}  // namespace fovea::cuda

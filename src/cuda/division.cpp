#include "cuda/division.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/check/messages.hpp"
#include "core/numerics.hpp"

namespace fovea::cuda {

namespace {

/// A shorter run of keys would not pay for its partial result and the merge.
constexpr std::int64_t kLeastKeys = 1024;

/// The runs that a batch entry's keys are long enough for.
std::int64_t most_runs(const detail::Problem& problem) {
  const detail::Sequences& sequences = problem.sequences;
  if (!sequences.ragged()) return problem.kv.tokens / kLeastKeys;
  const std::int64_t keys = sequences.key_tokens;
  const std::int64_t of_mean = keys / std::max<std::int64_t>(problem.q.batch, 1) / kLeastKeys;
  if (sequences.kind != detail::Sequences::Kind::kPaged) return of_mean;
  // One request may be far longer than the mean, or its bound may be loose. It is believed while
  // the runs' fp32 results take no more memory than K and V.
  const std::int64_t rows = std::max<std::int64_t>(sequences.query_tokens * problem.q.heads, 1);
  const std::int64_t of_longest = std::min(problem.kv.tokens, keys) / kLeastKeys;
  return std::max(of_mean, std::min(of_longest, keys * problem.kv.heads / rows));
}

}  // namespace

std::int64_t Division::rows(const detail::Problem& problem) const {
  if (rows_after == 0) return stored_queries(problem).tokens - rows_before;
  return detail::round_up<std::int64_t>(problem.q.tokens, detail::kBlock) - rows_after;
}

std::int64_t Division::row_tiles(const detail::Problem& problem) const {
  const detail::Shape& q = problem.q;
  const std::int64_t own = q.tokens - rows_before - rows_after;
  const std::int64_t padded = q.batch * detail::ceil_div<std::int64_t>(own, tile_rows);
  if (!problem.sequences.ragged()) return padded;
  return std::min(padded, problem.sequences.query_tokens / tile_rows + q.batch);
}

Division share_tiles(const detail::Problem& problem, const Division& apart) {
  const int warps = apart.tile_rows / kWarpRows;
  Division best = apart;
  for (int heads = 2; heads <= warps; ++heads) {
    if (problem.q.heads / problem.kv.heads % heads != 0) continue;
    Division shared = apart;
    shared.tile_heads = heads;
    shared.tile_rows = warps / heads * kWarpRows;
    if (shared.tiles(problem) <= best.tiles(problem)) best = shared;
  }
  return best;
}

int choose_splits(const detail::Problem& problem, const Division& whole, int seats) {
  constexpr std::int64_t kMostSplits = 64;
  // Whether a step is skipped depends on all the steps before it.
  if (is_sparse(problem)) return 1;

  const std::int64_t tiles = std::max<std::int64_t>(whole.tiles(problem), 1);
  std::int64_t splits = std::min({seats / tiles, most_runs(problem), kMostSplits});
  if (const char* text = std::getenv("FOVEA_SPLITS"); text != nullptr && *text != 0) {
    char* rest = nullptr;
    splits = std::strtol(text, &rest, 10);
    if (*rest != 0 || splits < 1 || splits > kMostSplits) {
      detail::fail("FOVEA_SPLITS is '", text, "'; expected a number from 1 to ", kMostSplits);
    }
  }
  // Tiles, and the rows of the partial results, keep their 32-bit indices.
  const std::int64_t room = detail::kMaxTokens / std::max(tiles, stored_queries(problem).tokens);
  return static_cast<int>(std::max<std::int64_t>(std::min(splits, room), 1));
}

std::optional<Division> choose_tail(const detail::Problem& problem, const Division& whole,
                                    int seats) {
  // With more rounds, one more costs no more than the tail would.
  constexpr std::int64_t kMostRounds = 3;
  constexpr std::int64_t kMostSplits = 4;
  if (!problem.shares_gpu || is_sparse(problem) || problem.causal || problem.window != Window{} ||
      problem.sequences.ragged() || whole.splits > 1 || whole.tile_heads > 1 ||
      problem.kv.tokens < 2 * kLeastKeys) {
    return {};
  }
  const std::int64_t tiles = whole.tiles(problem);
  const std::int64_t rounds = detail::ceil_div<std::int64_t>(tiles, seats);
  // The whole tiles keep their rounds while up to 3 seats in 16 are held.
  const std::int64_t room = rounds * (seats - seats * 3 / 16);
  if (rounds > kMostRounds || tiles <= room) return {};

  const std::int64_t per_head = whole.row_tiles(problem) / problem.q.batch;
  const std::int64_t siblings = tiles / per_head;
  const std::int64_t kept = room / siblings;
  const std::int64_t moved = tiles - kept * siblings;
  if (moved > seats || kept == 0) return {};
  Division tail = whole;
  tail.rows_after = static_cast<int>(kept) * whole.tile_rows;
  const std::int64_t filling = std::max<std::int64_t>((seats + moved / 2) / moved, 2);
  tail.splits = static_cast<int>(std::min({filling, kMostSplits, problem.kv.tokens / kLeastKeys}));
  return tail;
}

Division ahead_of(const detail::Problem& problem, const Division& tail) {
  return {.tile_rows = tail.tile_rows,
          .slices = tail.slices,
          .rows_before = static_cast<int>(tail.rows(problem))};
}

}  // namespace fovea::cuda

#include "cuda/division.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/check/messages.hpp"
#include "core/numerics.hpp"

namespace fovea::cuda {

std::int64_t Division::row_tiles(const detail::Problem& problem) const {
  const detail::Shape& q = problem.q;
  const std::int64_t padded = q.batch * detail::ceil_div<std::int64_t>(q.tokens, tile_rows);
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
  // A shorter run would not pay for its partial result and the merge.
  constexpr std::int64_t kLeastKeys = 1024;
  // Whether a step is skipped depends on all the steps before it.
  if (is_sparse(problem)) return 1;

  const std::int64_t tiles = std::max<std::int64_t>(whole.tiles(problem), 1);
  const std::int64_t keys =
      problem.sequences.ragged()
          ? problem.sequences.key_tokens / std::max<std::int64_t>(problem.q.batch, 1)
          : problem.kv.tokens;
  std::int64_t splits = std::min({seats / tiles, keys / kLeastKeys, kMostSplits});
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

}  // namespace fovea::cuda

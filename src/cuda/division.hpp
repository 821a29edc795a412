// How a call is cut into tiles: by queries, by V's channels and, if those are too few, by keys.
#pragma once

#include "core/engine.hpp"

namespace fovea::cuda {

/// The queries that one warp computes.
constexpr int kWarpRows = 16;

struct Division {
  /// The queries that a tile has of each of its heads.
  int tile_rows = 0;
  /// Runs of V's channels, each of which takes a tile of its own.
  int slices = 1;
  /// Runs of keys, likewise. Their results are merged.
  int splits = 1;
  /// Query heads to a tile. They have the same key head, and take turns at its warps.
  int tile_heads = 1;

  /// The most row tiles that a head has over the whole batch.
  [[nodiscard]] std::int64_t row_tiles(const detail::Problem& problem) const;
  [[nodiscard]] std::int64_t tiles(const detail::Problem& problem) const {
    return row_tiles(problem) * (problem.q.heads / tile_heads) * slices * splits;
  }
};

/// With as many heads to a tile as leave the fewest tiles. `apart` has one to each.
Division share_tiles(const detail::Problem& problem, const Division& apart);

/// As many splits as keep `seats` thread blocks busy, or as FOVEA_SPLITS asks for.
int choose_splits(const detail::Problem& problem, const Division& whole, int seats);

}  // namespace fovea::cuda

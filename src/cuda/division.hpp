// How a call is cut into tiles: by queries, by V's channels and, if those are too few, by keys.
#pragma once

#include "core/engine.hpp"

namespace fovea::cuda {

struct Division {
  int tile_rows = 0;
  /// Runs of V's channels, each of which takes a tile of its own.
  int slices = 1;
  /// Runs of keys, likewise. Their results are merged.
  int splits = 1;

  /// The most row tiles that a head has over the whole batch.
  [[nodiscard]] std::int64_t row_tiles(const detail::Problem& problem) const;
  [[nodiscard]] std::int64_t tiles(const detail::Problem& problem) const {
    return row_tiles(problem) * problem.q.heads * slices * splits;
  }
};

/// As many splits as keep `seats` thread blocks busy, or as FOVEA_SPLITS asks for.
int choose_splits(const detail::Problem& problem, const Division& whole, int seats);

}  // namespace fovea::cuda

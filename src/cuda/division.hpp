// How a call is cut into tiles: by queries, by V's channels and, if those are too few, by keys.
#pragma once

#include <optional>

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
  /// Each head's first or last queries, in whole blocks, that are left to another launch.
  int rows_before = 0, rows_after = 0;

  /// A head's stored rows that are this launch's.
  [[nodiscard]] std::int64_t rows(const detail::Problem& problem) const;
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

/// Beside another stream's kernel, a few tiles of a short call would need a round of their own.
/// They become its tail: each head's first rows, with their keys split, in a second launch that
/// fills the `seats` as they come free. The choice depends on the shapes and the GPU alone.
std::optional<Division> choose_tail(const detail::Problem& problem, const Division& whole,
                                    int seats);

/// The first launch of a call that has this tail.
Division ahead_of(const detail::Problem& problem, const Division& tail);

}  // namespace fovea::cuda

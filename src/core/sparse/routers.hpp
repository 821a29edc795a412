// The settings of each router. A backend has one `find_routes` for each, in its route/ folder.
// They are plain data, so that kernels take them by value.
#pragma once

#include <algorithm>
#include <array>
#include <variant>

#include "core/sparse/clusters.hpp"
#include "fovea/sparse.hpp"

namespace fovea::detail {

/// Reads the caller's pattern.
struct PatternRouter {};

/// Keeps a fixed number of each region's blocks: those with the best scores, and of equals the
/// first. Queries' means are rounded to the inputs' type, like the keys'.
struct TopRouter {
  /// It starts where the one before it ends, and keeps at least one block.
  struct Region {
    int end = 0, kept = 0;
  };

  /// The blocks before the first region. Every query keeps them, and their own keep every block.
  int dense = 0;
  std::array<Region, Vsa::kMaxSegments + 1> regions{};
  int region_count = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int begin(int region) const {
    return region == 0 ? dense : regions[region - 1].end;
  }
  /// Appends a region, unless it is empty.
  constexpr void add(int blocks, int kept) {
    if (blocks == 0) return;
    regions[region_count] = {begin(region_count) + blocks, std::max(kept, 1)};
    ++region_count;
  }
};

/// Keeps the blocks that score `tau` standard deviations above their row's mean.
struct SolRouter {
  /// Added to the variance of the scores, in log2 units.
  static constexpr float kEpsilon = 1e-6F;

  float tau = 0;
  SolThreshold threshold = SolThreshold::kDiag;
  /// The blocks that the sink touches.
  int sink_begin = 0, sink_end = 0;

  /// The pairs that are kept whatever they score: neighbours, and those with a block in the sink.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool always_exact(int query, int key) const {
    const auto in_sink = [this](int block) { return block >= sink_begin && block < sink_end; };
    return (query - key <= 1 && key - query <= 1) || in_sink(query) || in_sink(key);
  }
};

/// Keeps the sinks' blocks, and the share of the others that is worth most. Of equals it keeps the
/// first. A query block of a sink keeps every block that has keys.
struct ClusterRouter {
  double density = 1;

  /// Rounded up, but not for the last bits of a product such as 0.1 * 30.
  [[nodiscard]] FOVEA_HOST_DEVICE int kept(const Parts& keys) const {
    const int others = ceil_div(keys.present, kBlock) - keys.sink_blocks();
    return keys.sink_blocks() + static_cast<int>(ceil(density * others * (1 - 1e-12)));
  }
};

/// It counts only where the walk is routed.
using Router = std::variant<PatternRouter, TopRouter, SolRouter, ClusterRouter>;

}  // namespace fovea::detail

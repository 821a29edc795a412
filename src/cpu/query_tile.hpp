// The two ends of a tile's life: its queries come in, and its results go out.
#pragma once

#include "cpu/layout.hpp"

namespace fovea::cpu {

/// Up to `kTileQueries` consecutive queries of one head, and the prepared head that they attend to.
struct TileJob {
  const detail::Problem& problem;
  const detail::AttendArgs& args;
  const KvLayout& layout;
  Place first;
  int count;
  std::int64_t kv_head;

  [[nodiscard]] Place query(int index) const {
    return {first.batch, first.token + index, first.head};
  }
  [[nodiscard]] int head_dim() const { return static_cast<int>(problem.q.head_dim); }
  /// Lanes to keep defined: kernels work on whole vectors.
  [[nodiscard]] int lanes() const { return detail::round_up(count, kPanel); }
  [[nodiscard]] const HeadStats& stats() const {
    return object_at<HeadStats>(args.prepared, layout.stats_at(first.batch, kv_head));
  }
};

/// Per query, what smoothing the keys took out of the LSE.
using LseOffsets = std::array<float, kTileQueries>;

/// Loads the queries in the form that `kernel` multiplies, and clears the running softmax.
LseOffsets open_tile(const TileJob& job, const Kernel& kernel, Tile& tile);
/// Normalises, and writes the output and the LSE.
void close_tile(const TileJob& job, const LseOffsets& offsets, const Tile& tile);

}  // namespace fovea::cpu

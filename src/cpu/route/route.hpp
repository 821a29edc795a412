// The routers, a file each. One finds a tile's route: a flag for each key block that is exact.
#pragma once

#include "cpu/prepare/pool.hpp"

namespace fovea::cpu {

using Route = std::span<std::uint8_t>;

/// What a router reads, and its thread's arrays, which have an entry for each key block.
struct Routing {
  const detail::SparseArgs& args;
  const BlockMeans& means;
  /// It starts cleared.
  Route route;
  std::span<float> scores, spare;
};

/// Returns false, and leaves the route cleared, if the caller's data is malformed.
bool find_routes(const detail::PatternRouter& router, const TileJob& job, const Routing& routing);
bool find_routes(const detail::VsaRouter& router, const TileJob& job, const Routing& routing);
bool find_routes(const detail::SolRouter& router, const TileJob& job, const Routing& routing);

/// Sets the scores to the product of `query` with each block's mean key, times `factor`.
void score_blocks(const TileJob& job, const Routing& routing, const Row& query, float factor);

/// Attention to the mean values, with the scores that the router left.
Row coarse_attention(const TileJob& job, const Routing& routing);

}  // namespace fovea::cpu

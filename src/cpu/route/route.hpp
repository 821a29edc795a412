// The routers, a file each. One finds a tile's route: a flag for each key block that is exact.
#pragma once

#include "cpu/order/clusters.hpp"
#include "cpu/prepare/pool.hpp"

namespace fovea::cpu {

using Route = std::span<std::uint8_t>;

/// What a router reads, and its thread's arrays, which have an entry for each key block.
struct Routing {
  const detail::SparseArgs& args;
  const BlockMeans& means;
  const Clusters& clusters;
  /// It starts cleared.
  Route route;
  std::span<float> scores, spare;

  /// With the entries of these key blocks alone.
  [[nodiscard]] Routing part(int begin, int end) const {
    const auto cut = [&](auto all) { return all.first(end).subspan(begin); };
    return {args, means, clusters, cut(route), cut(scores), cut(spare)};
  }
};

/// Returns false, and leaves the route cleared, if the caller's data is malformed.
bool find_routes(const detail::PatternRouter& router, const TileJob& job, const Routing& routing);
bool find_routes(const detail::TopRouter& router, const TileJob& job, const Routing& routing);
bool find_routes(const detail::SolRouter& router, const TileJob& job, const Routing& routing);
bool find_routes(const detail::ClusterRouter& router, const TileJob& job, const Routing& routing);

/// Sets the scores to the product of `query` with each block's mean key, times `factor`.
void score_blocks(const TileJob& job, const Routing& routing, const Row& query, float factor);

/// Routes to the `wanted` best scores, and of equals the first. NaN ranks first, so that it shows
/// in the result.
void keep_best(const Routing& routing, int wanted);

/// Attention to the mean values, with the scores that the router left.
Row coarse_attention(const TileJob& job, const Routing& routing);

}  // namespace fovea::cpu

// The router of clustered attention: each query block keeps the sinks and the blocks of most worth.
#include <algorithm>

#include "cpu/route/route.hpp"

namespace fovea::cpu {

bool find_routes(const detail::ClusterRouter& router, const TileJob& job, const Routing& routing) {
  const Clusters& clusters = routing.clusters;
  const detail::Parts keys = clusters.parts(Clusters::kKeys, job.first.batch);
  const detail::Parts queries = clusters.parts(Clusters::kQueries, job.first.batch);
  const int filled = detail::ceil_div(keys.present, kBlock);
  if (job.route_row() < queries.sink_blocks()) {
    std::ranges::fill(routing.route.first(filled), 1);
    return true;
  }
  // Queries that are padding must not steer the others of their block.
  TileJob steering = job;
  const auto real = static_cast<int>(queries.present - job.first.token);
  if (real > 0) steering.count = std::min(job.count, real);
  score_blocks(job, routing, mean_query(steering, job.problem.kv.dtype),
               job.problem.scale * detail::kLog2E);
  const float* worths = clusters.worths(job.first.batch, job.kv_head);
  for (int block = 0; float& score : routing.scores) {
    // A summary that is not finite ranks first, whatever the signs.
    score = block < keys.sink_blocks() || !std::isfinite(score) ? kInfinity : score + worths[block];
    if (block++ >= filled) score = -kInfinity;
  }
  keep_best(routing, router.kept(keys));
  return true;
}

}  // namespace fovea::cpu

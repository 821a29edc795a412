// The router of VSA (arXiv 2505.13389) and SLA (arXiv 2509.24006).
#include <algorithm>

#include "cpu/route/route.hpp"

namespace fovea::cpu {

bool find_routes(const detail::TopRouter& router, const TileJob& job, const Routing& routing) {
  // A dense block needs its scores too, for the coarse term.
  score_blocks(job, routing, mean_query(job.whole_block(), job.problem.kv.dtype),
               1 / std::sqrt(static_cast<float>(job.head_dim())));
  if (job.problem.sparse.first_query_block + job.route_row() < router.dense) {
    std::ranges::fill(routing.route, 1);
    return true;
  }
  std::ranges::fill(routing.route.first(router.dense), 1);
  for (int region = 0; region < router.region_count; ++region) {
    const auto [end, kept] = router.regions[region];
    keep_best(routing.part(router.begin(region), end), kept);
  }
  return true;
}

}  // namespace fovea::cpu

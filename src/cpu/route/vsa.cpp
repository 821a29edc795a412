// VSA's router (arXiv 2505.13389).

#include "cpu/route/route.hpp"

namespace fovea::cpu {

bool find_routes(const detail::VsaRouter& router, const TileJob& job, const Routing& routing) {
  score_blocks(job, routing, mean_query(job, job.problem.kv.dtype),
               1 / std::sqrt(static_cast<float>(job.head_dim())));
  keep_best(routing, router.kept_tiles);
  return true;
}

}  // namespace fovea::cpu

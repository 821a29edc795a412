// VSA's router (arXiv 2505.13389).
#include <functional>

#include "cpu/route/route.hpp"

namespace fovea::cpu {

bool find_routes(const detail::VsaRouter& router, const TileJob& job, const Routing& routing) {
  score_blocks(job, routing, mean_query(job, job.problem.kv.dtype),
               1 / std::sqrt(static_cast<float>(job.head_dim())));
  // NaN ranks first, so that it shows in the result.
  const auto rank = [](float score) { return std::isnan(score) ? kInfinity : score; };
  const auto best = routing.spare.begin();
  const auto last_kept = best + router.kept_tiles - 1;
  std::ranges::transform(routing.scores, best, rank);
  std::ranges::nth_element(routing.spare, last_kept, std::greater{});
  const float least = *last_kept;
  auto ties = std::count(best, last_kept + 1, least);
  for (std::size_t tile = 0; tile < routing.route.size(); ++tile) {
    const float score = rank(routing.scores[tile]);
    routing.route[tile] = score > least || (score == least && ties-- > 0) ? 1 : 0;
  }
  return true;
}

}  // namespace fovea::cpu

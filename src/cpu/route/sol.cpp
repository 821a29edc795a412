// SOL's router (arXiv 2607.24027).
#include "cpu/route/route.hpp"

namespace fovea::cpu {

bool find_routes(const detail::SolRouter& router, const TileJob& job, const Routing& routing) {
  const Route route = routing.route;
  const std::span<const float> scores = routing.scores;
  const auto blocks = static_cast<int>(route.size());
  const float factor = job.problem.scale * detail::kLog2E;
  const Row query = mean_query(job, DType::kFloat32);
  score_blocks(job, routing, query, factor);

  // Until the last loop, the route flags the blocks that have keys.
  for (int block = 0; block < blocks; ++block) {
    const Biases& biases = job.biases()[block];
    route[block] = biases[0] != -kInfinity || present_keys(biases) > 0 ? 1 : 0;
  }
  const auto count = static_cast<double>(std::max<std::int64_t>(std::ranges::count(route, 1), 1));
  const auto mean_of = [&](auto term) {
    double sum = 0;
    for (int block = 0; block < blocks; ++block) sum += route[block] != 0 ? term(scores[block]) : 0;
    return sum / count;
  };
  const double mean = mean_of([](double score) { return score; });
  double variance = 0;
  if (router.threshold == SolThreshold::kExact) {
    // The variance of the scores is the quadratic form of the keys' covariance, without the matrix.
    variance = mean_of([mean](double score) { return (score - mean) * (score - mean); });
  } else {
    const float* variances = routing.means.variances(job.first.batch, job.kv_head);
    for (int c = 0; c < job.head_dim(); ++c) {
      const double scaled = double{query[c]} * factor;
      variance += scaled * scaled * variances[c];
    }
  }
  const double threshold = mean + router.tau * std::sqrt(variance + detail::SolRouter::kEpsilon);
  const int own = job.problem.sparse.first_query_block + job.route_row();
  for (int block = 0; block < blocks; ++block) {
    // A NaN, such as a padding query may hold, keeps the block.
    if (scores[block] <= threshold && !router.always_exact(own, block)) route[block] = 0;
  }
  return true;
}

}  // namespace fovea::cpu

#include "cpu/route/route.hpp"

#include <functional>

namespace fovea::cpu {

void score_blocks(const TileJob& job, const Routing& routing, const Row& query, float factor) {
  const BlockMeans& means = routing.means;
  const float* key = means.keys(job.first.batch, job.kv_head);
  for (float& score : routing.scores) {
    std::array<Quad, kPanel / 4> sums{};
    for (int c = 0; c < means.width();) {
      for (Quad& sum : sums) {
        sum += load_quad(&query[c]) * load_quad(key + c);
        c += 4;
      }
    }
    const Quad sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    score = ((sum[0] + sum[1]) + (sum[2] + sum[3])) * factor;
    key += means.width();
  }
}

void keep_best(const Routing& routing, int wanted) {
  if (wanted == 0) return;
  const auto rank = [](float score) { return std::isnan(score) ? kInfinity : score; };
  const auto best = routing.spare.begin();
  const auto last_kept = best + wanted - 1;
  std::ranges::transform(routing.scores, best, rank);
  std::ranges::nth_element(routing.spare, last_kept, std::greater{});
  const float least = *last_kept;
  auto ties = std::count(best, last_kept + 1, least);
  for (std::size_t block = 0; block < routing.route.size(); ++block) {
    const float score = rank(routing.scores[block]);
    routing.route[block] = score > least || (score == least && ties-- > 0) ? 1 : 0;
  }
}

Row coarse_attention(const TileJob& job, const Routing& routing) {
  const float top = std::ranges::max(routing.scores);
  const float* value = routing.means.values(job.first.batch, job.kv_head);
  const int width = routing.means.width();
  Row total{};
  float sum = 0;
  for (const float score : routing.scores) {
    const float weight = std::exp(score - top);
    for (int c = 0; c < width; ++c) total[c] += weight * value[c];
    sum += weight;
    value += width;
  }
  for (int c = 0; c < width; ++c) total[c] /= sum;
  return total;
}

}  // namespace fovea::cpu

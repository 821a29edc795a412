#include "cuda/order/clusters.hpp"

#include "cuda/carver.hpp"

namespace fovea::cuda {

Clusters carve_clusters(const detail::Problem& problem, Carver& carver) {
  const KvFormat& kv = problem.kv;
  Clusters clusters{
      .sides = {{static_cast<int>(problem.q.tokens), static_cast<int>(problem.q.heads)},
                {static_cast<int>(kv.tokens), static_cast<int>(kv.heads)}},
      .batch = static_cast<int>(kv.batch)};
  auto& [queries, keys] = clusters.sides;
  if (kv.has_lengths || kv.key_mask != KeyMask::kNone ||
      problem.sparse.order.sinks != detail::SinkRanges{}) {
    keys.parts = carver.take<detail::Parts>(kv.batch);
    keys.first_order = carver.take<int>(keys.start_of(kv.batch));
    if (queries.tokens == keys.tokens) {
      queries.parts = keys.parts;
      queries.first_order = keys.first_order;
    }
  }
  for (ClusterSide& side : clusters.sides) {
    const std::int64_t slots = side.start_of(kv.batch * side.heads);
    side.features = carver.take<std::int8_t>(slots * detail::clusters::kFeatures);
    side.order = carver.take<int>(slots);
    side.spare = carver.take<std::uint32_t>(slots);
  }
  const std::int64_t heads = kv.batch * kv.heads;
  const std::int64_t channels = padded_head_dim(kv.head_dim);
  clusters.means = carver.take<float>(2 * heads * channels);
  clusters.covariances = carver.take<float>(2 * heads * channels * channels);
  clusters.projections = carver.take<std::uint16_t>(2 * heads * Clusters::kRows * channels);
  clusters.terms = carver.take<float2>(2 * heads * Clusters::kRows);
  clusters.steps = carver.take<float>(heads);
  clusters.tilts = carver.take<float>(keys.start_of(heads));
  clusters.shares = carver.take<float>(keys.start_of(heads));
  const int blocks = detail::round_up(detail::ceil_div(keys.tokens, kBlock), kBlock);
  clusters.biases = carver.take<float>(heads * blocks);
  clusters.worths = carver.take<float>(heads * blocks);
  return clusters;
}

void order_by_content(const Clusters& clusters, const detail::Task& task, KeySpan* spans,
                      cudaStream_t stream) {
  const detail::Problem& problem = task.problem;
  if (clusters.sides[Clusters::kKeys].parts != nullptr) {
    sort_into_parts(clusters, problem.sparse.order.sinks, task.keys, spans, stream);
  }
  sample_moments(clusters, problem, task.args.q, task.keys.k, stream);
  fit_basis(clusters, problem.kv, stream);
  project_tokens(clusters, problem, task.args.q, task.keys.k, stream);
  cut_tree(clusters, stream);
  tilt_blocks(clusters, problem.scale, stream);
}

}  // namespace fovea::cuda

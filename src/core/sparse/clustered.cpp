// Clustered attention: blocks of similar tokens, the best of which are exact.
#include "core/sparse/methods.hpp"

namespace fovea::detail {

Sparsity declare(const Clustered& clustered) {
  if (std::isnan(clustered.density) || clustered.density <= 0 || clustered.density > 1) {
    fail("density is ", Exact{clustered.density},
         "; expected more than 0 and at most 1, the share of blocks that are exact");
  }
  for (const TokenRange& sink : clustered.sinks) {
    if (sink.start < 0 || sink.stop < sink.start) {
      fail("sink has ", sink, "; expected (start, stop) with 0 <= start <= stop");
    }
  }
  return {.name = "Clustered",
          .suffix = "_clustered",
          .walk = Sparsity::Walk::kRouted,
          .means = true,
          .order = {.kind = Ordering::Kind::kClusters}};
}

void fit(const Clustered& clustered, const Planner& planner, Sparsity& needs) {
  const KvFormat& kv = planner.problem.kv;
  planner.check_no_modifiers();
  planner.check_poolable();
  if (kv.key_mask == KeyMask::kAdditive) {
    fail<NotImplementedError>("mask is additive but Clustered cannot weigh the keys of a block's ",
                              "summary; a boolean mask or kv_lengths works");
  }
  if (planner.problem.q.tokens > kMaxSparseKeys) {
    fail("q has ", planner.problem.q.tokens, " tokens; the limit for Clustered is ",
         kMaxSparseKeys);
  }
  for (std::size_t i = 0; i < clustered.sinks.size(); ++i) {
    const TokenRange& sink = clustered.sinks[i];
    if (sink.stop > kv.tokens) {
      fail("sink has ", sink, " but k has ", kv.tokens, " tokens; it must lie within them");
    }
    if (sink.start == sink.stop) continue;
    needs.order.sinks.starts[i] = static_cast<int>(sink.start);
    needs.order.sinks.stops[i] = static_cast<int>(sink.stop);
  }
  needs.router = ClusterRouter{clustered.density};
  needs.proxies = Sparsity::Proxies::kMeans;
  needs.masked_proxies = true;
}

}  // namespace fovea::detail

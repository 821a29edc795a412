// The router of clustered attention: each query block keeps the sinks and the blocks of most worth.
#include "cuda/route/select.cuh"
#include "cuda/route/top.cuh"

namespace fovea::cuda {
namespace {

struct PickWorthiest {
  static constexpr bool kNarrow = true;

  detail::ClusterRouter router;
  Clusters clusters;
  /// The softmax scale in log2 units.
  float scale;

  FOVEA_INLINE void operator()(const Scoring& p, const float* scores, const float* /*query*/,
                               int row) const {
    const int flat_head = row / p.routes.query_blocks;
    const int batch = flat_head / p.heads;
    const detail::Parts keys = clusters.sides[Clusters::kKeys].parts_of(batch);
    const int filled = ceil_div(keys.present, kBlock);
    const float* worths = clusters.worths + std::int64_t{flat_head / p.heads_per_kv} *
                                                detail::round_up(p.routes.key_blocks, kBlock);
    const auto worth = [&](int block, float score, float gain) {
      // A summary that is not finite ranks first, whatever the signs.
      const bool first = block < keys.sink_blocks() || fabsf(score) == INFINITY;
      return block >= filled ? -INFINITY
                             : (first ? INFINITY : fminf(fmaf(score, scale, gain), INFINITY));
    };
    if (filled == 0) return write_row(p.routes, row, [](int /*block*/) { return false; });
    const bool of_sink = row % p.routes.query_blocks <
                         clusters.sides[Clusters::kQueries].parts_of(batch).sink_blocks();
    pick_top(p.routes, row, of_sink ? filled : router.kept(keys), [&](int block) {
      const float4 four = *reinterpret_cast<const float4*>(scores + block);
      const float4 gains =
          block < filled ? __ldg(reinterpret_cast<const float4*>(worths + block)) : float4{};
      return float4{worth(block, four.x, gains.x), worth(block + 1, four.y, gains.y),
                    worth(block + 2, four.z, gains.z), worth(block + 3, four.w, gains.w)};
    });
  }
};

}  // namespace

void find_routes(const detail::ClusterRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream) {
  select_blocks(Scoring(work, task),
                PickWorthiest{router, work.clusters, task.problem.scale * detail::kLog2E}, stream);
}

}  // namespace fovea::cuda

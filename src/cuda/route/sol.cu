// SOL's router: the blocks above a threshold, the band and the sink. A NaN keeps a whole row.
#include "cuda/route/select.cuh"

namespace fovea::cuda {
namespace {

struct PickAbove {
  static constexpr bool kNarrow = false;

  detail::SolRouter router;
  /// A block is empty if its proxy's bias is -inf.
  Keys proxies;
  /// As in `RoutedWorkspace`. Without them, the threshold takes the variance of the scores.
  float* variances;
  /// The softmax scale in log2 units.
  float scale;
  int first_query_block;

  [[nodiscard]] FOVEA_INLINE bool holds_keys(int batch, int block) const {
    return proxies.block_bias(batch, 0)[block] >= 0;
  }

  FOVEA_INLINE void operator()(const Scoring& p, const float* scores, const float* query,
                               int row) const {
    const int blocks = p.routes.key_blocks;
    const int flat_head = row / p.routes.query_blocks;
    const int batch = flat_head / p.heads;
    const auto sum_of = [&](auto term) {
      float sum = 0;
#pragma unroll 4
      for (int block = lane(); block < blocks; block += kWarp) {
        const float value = term(scores[block]);
        sum += holds_keys(batch, block) ? value : 0;
      }
      return warp_sum(sum);
    };
    const float count = sum_of([](float) { return 1.0F; });
    const float mean = sum_of([](float score) { return score; }) / count;
    float variance = 0;
    if (variances == nullptr) {
      variance = sum_of([&](float score) { return (score - mean) * (score - mean); }) / count;
    } else {
      const float* of_channel = variances + std::int64_t{flat_head / p.heads_per_kv} * p.channels();
      for (int c = lane(); c < p.channels(); c += kWarp)
        variance += query[c] * query[c] * of_channel[c];
      variance = warp_sum(variance);
    }
    const float margin = router.tau * sqrtf(scale * scale * variance + detail::SolRouter::kEpsilon);
    write_row(p.routes, row, [&](int block) {
      return block < blocks && holds_keys(batch, block) &&
             (!(scale * (scores[block] - mean) <= margin) ||
              router.always_exact(first_query_block + row % p.routes.query_blocks, block));
    });
  }
};

/// A warp to a channel of a head's mean keys, and a thread block to the 8 that share a sector.
template <class T>
__global__ void __launch_bounds__(8 * kWarp)
    variance_kernel(const __grid_constant__ Scoring p, const __grid_constant__ PickAbove picker) {
  const std::int64_t index = std::int64_t{blockIdx.x} * 8 + threadIdx.x / kWarp;
  const int flat_head = static_cast<int>(index / p.channels());
  const int batch = flat_head / (p.heads / p.heads_per_kv);
  const T* keys = static_cast<const T*>(p.k_means.data) + flat_head * p.k_means.head_stride +
                  index % p.channels();
  const auto sum_of = [&](auto term) {
    float sum = 0;
#pragma unroll 8
    for (int block = lane(); block < p.routes.key_blocks; block += kWarp) {
      const float value = term(static_cast<float>(keys[block * p.channels()]));
      sum += picker.holds_keys(batch, block) ? value : 0;
    }
    return warp_sum(sum);
  };
  const float count = sum_of([](float) { return 1.0F; });
  const float mean = sum_of([](float key) { return key; }) / count;
  const float variance = sum_of([&](float key) { return (key - mean) * (key - mean); }) / count;
  if (lane() == 0) picker.variances[index] = variance;
}

}  // namespace

void find_routes(const detail::SolRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream) {
  const detail::Problem& problem = task.problem;
  const Scoring p(work, task);
  const PickAbove picker{.router = router,
                         .proxies = work.routing.proxies.keys,
                         .variances = work.variances,
                         .scale = problem.scale * detail::kLog2E,
                         .first_query_block = problem.sparse.first_query_block};
  if (problem.sparse.variances) {
    with_input_type(problem.kv.dtype, [&]<class T>() {
      launch(variance_kernel<T>, problem.kv.batch * problem.kv.heads * p.channels() / 8, 8 * kWarp,
             0, stream, p, picker);
    });
  }
  select_blocks(p, picker, stream);
}

}  // namespace fovea::cuda

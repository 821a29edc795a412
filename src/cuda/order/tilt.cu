// Weighs each block's keys as the mean query does, a block to a warp.
//
// With these shares, a summary's score plus their entropy is exactly the log of the weight that the
// mean query gives the block. For other queries it is that log's tangent.
#include "cuda/device.cuh"
#include "cuda/order/clusters.hpp"

namespace fovea::cuda {
namespace {

using detail::clusters::kFeatures;

constexpr int kWarps = 8;

/// The root mean square distance of the warp's `count` tokens from their mean. The others are zero.
FOVEA_INLINE float spread_of(const int4 (&tokens)[2], int count) {
  int squares = 0;
  float of_mean = 0;
#pragma unroll
  for (int feature = 0; feature < kFeatures; ++feature) {
    int sum = 0;
#pragma unroll
    for (const int4& token : tokens) {
      const int word = (&token.x)[feature / 4];
      sum = __dp4a(word, 1 << feature % 4 * 8, sum);
      if (feature % 4 == 0) squares = __dp4a(word, word, squares);
    }
    const float mean = __fdividef(static_cast<float>(__reduce_add_sync(kAllLanes, sum)),
                                  static_cast<float>(count));
    of_mean += mean * mean;
  }
  return sqrtf(
      fmaxf(static_cast<float>(__reduce_add_sync(kAllLanes, squares)) / static_cast<float>(count) -
                of_mean,
            0));
}

__global__ void __launch_bounds__(kWarps* kWarp)
    tilt_kernel(const __grid_constant__ Clusters p, int blocks, float scale) {
  const ClusterSide& keys = p.sides[Clusters::kKeys];
  const std::int64_t index = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  const auto head = static_cast<int>(index / blocks);
  const auto first = static_cast<int>(index % blocks) * kBlock;
  const std::int64_t start = keys.start_of(head);
  const int count = min(keys.parts_of(head / keys.heads).present - first, kBlock);
  if (count <= 0) {
    p.biases[index] = p.worths[index] = -INFINITY;
    if (first < keys.tokens)
      p.shares[start + first + lane()] = p.shares[start + first + kWarp + lane()] = 0;
    return;
  }

  float tilts[2] = {-INFINITY, -INFINITY};
  int4 tokens[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (i * kWarp + lane() >= count) continue;
    const std::int64_t token = start + keys.order[start + first + i * kWarp + lane()];
    tokens[i] = reinterpret_cast<const int4*>(keys.features)[token];
    // A key that is not finite reaches the summary through its own numbers.
    tilts[i] = fabsf(p.tilts[token]) < INFINITY ? p.tilts[token] : 0;
  }
  float top = fmaxf(tilts[0], tilts[1]);
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
  float weights[2];
  float mean_depth = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    weights[i] = fast_exp2(tilts[i] - top);
    if (weights[i] > 0) mean_depth += weights[i] * (top - tilts[i]);
  }
  const float total = warp_sum(weights[0] + weights[1]);
#pragma unroll
  for (int i = 0; i < 2; ++i) p.shares[start + first + i * kWarp + lane()] = weights[i] / total;
  const float entropy = log2f(total) + warp_sum(mean_depth) / total;
  const float spread = spread_of(tokens, count) * p.steps[head] * fabsf(scale);
  p.biases[index] = entropy;
  p.worths[index] = entropy + detail::kLog2E * detail::clusters::risk(spread);
}

}  // namespace

void tilt_blocks(const Clusters& clusters, float scale, cudaStream_t stream) {
  const ClusterSide& keys = clusters.sides[Clusters::kKeys];
  const int blocks = detail::round_up(ceil_div(keys.tokens, kBlock), kBlock);
  launch(tilt_kernel, std::int64_t{clusters.batch} * keys.heads * blocks / kWarps, kWarps * kWarp,
         0, stream, clusters, blocks, scale);
}

}  // namespace fovea::cuda

// QK-norm and RoPE, a token to a thread block.
#include "cuda/stages.hpp"
#include "ops/norm_rope/pairs.cuh"

namespace fovea::cuda {
namespace {

using namespace rope;

template <bool Split, bool General>
FOVEA_INLINE void transform_token(const Params& p, int2 token) {
  const int heads_at_once = static_cast<int>(blockDim.x) / p.head_threads;
  float of_token = 0;
  if (p.across_heads) {
    // The second pass finds the token in the L1 cache.
#pragma unroll 1
    for (int first = 0; first < p.heads; first += heads_at_once) {
      of_token += Pairs<Split, General>(p, token, first).load(p.x).squares();
    }
    of_token = block_sum(of_token) / static_cast<float>(p.heads);
  }
#pragma unroll 1
  for (int first = 0; first < p.heads; first += heads_at_once) {
    const Pairs<Split, General> pairs(p, token, first);
    Values x = pairs.load(p.x);
    const float squares = p.across_heads ? of_token : sum_over(p.head_threads, x.squares());
    if (!pairs.exist()) continue;
    if (p.weight.exist()) {
      const float factor = rsqrtf(squares / static_cast<float>(p.head_dim) + p.eps);
      const Values weight = pairs.load(p.weight);
#pragma unroll
      for (int i = 0; i < Values::kCount; ++i) x[i] *= factor * weight[i];
    }
    pairs.rotate(x, Turn::kForth);
    pairs.store(p.out, x);
  }
}

template <bool Split, bool General>
__global__ void __launch_bounds__(kMostThreads, 2)
    norm_rope_kernel(const __grid_constant__ Params p) {
  for (std::int64_t index = blockIdx.x; index < p.all_tokens; index += gridDim.x) {
    transform_token<Split, General>(p, p.token(index));
  }
}

}  // namespace

void norm_rope(const detail::NormRopeArgs& args, cudaStream_t stream) {
  constexpr std::int64_t kMostBlocks = 1 << 30;
  const Params params(args);
  const auto of_whole =
      args.split_pairs ? norm_rope_kernel<true, false> : norm_rope_kernel<false, false>;
  const auto of_part =
      args.split_pairs ? norm_rope_kernel<true, true> : norm_rope_kernel<false, true>;
  launch(2 * args.angles == args.shape.head_dim ? of_whole : of_part,
         std::min(params.all_tokens, kMostBlocks), params.threads(), 0, stream, params);
}

}  // namespace fovea::cuda

// The gradients of QK-norm and RoPE. With g the output's gradient turned back, and f the norm's
// factor, x gets f * (g * w - x * f^2 * mean(g * w * x)), and w the sum of g * x * f over tokens.
//
// A thread block keeps one group of heads, and takes every `parts`-th token. So a thread sums its
// channels' share of w's gradient in registers, and a second kernel adds the shares in fixed order.
#include "cuda/stages.hpp"
#include "ops/norm_rope/pairs.cuh"

namespace fovea::cuda {
namespace {

using namespace rope;

struct BackwardParams {
  /// Its `out` receives the gradient of x.
  Params forward;
  /// `shares` has a token for each part, and exists if the weight's gradient is wanted.
  Runs out_grad, shares;
  int parts;
  /// Of heads. There is one unless a token needs more than `kMostThreads`.
  int groups;
};

template <bool Split>
FOVEA_INLINE void backward_token(const BackwardParams& b, int2 token, int own_group,
                                 Values& share) {
  const Params& p = b.forward;
  const int heads_at_once = static_cast<int>(blockDim.x) / p.head_threads;
  Values x, grad, weight;
  float2 sums{};  // Of x * x, and of g * w * x.
  // A norm across heads needs the sums of every group. The last one loaded is the block's own.
  int before_own = p.across_heads ? b.groups : 1;
#pragma unroll 1
  do {
    --before_own;
    const int group = own_group - before_own + (own_group < before_own ? b.groups : 0);
    const Pairs<Split> pairs(p, token, group * heads_at_once);
    grad = pairs.load(b.out_grad);
    pairs.rotate(grad, Turn::kBack);
    if (!p.weight.exist()) return pairs.store(p.out, grad);
    x = pairs.load(p.x);
    weight = pairs.load(p.weight);
    sums.x += x.squares();
#pragma unroll
    for (int i = 0; i < Values::kCount; ++i) sums.y = fmaf(grad[i] * weight[i], x[i], sums.y);
  } while (before_own > 0);

  sums = p.across_heads ? block_sum(sums) : sum_over(p.head_threads, sums);
  const float count =
      static_cast<float>(p.head_dim) * static_cast<float>(p.across_heads ? p.heads : 1);
  const float factor = rsqrtf(sums.x / count + p.eps);
  const float along_x = factor * sums.y / count;
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
    const float normed = x[i] * factor;
    share[i] = fmaf(grad[i], normed, share[i]);
    grad[i] = factor * (grad[i] * weight[i] - normed * along_x);
  }
  Pairs<Split>(p, token, own_group * heads_at_once).store(p.out, grad);
}

/// Limits the registers so that a multiprocessor holds two thread blocks of 40 heads of 128. Split
/// pairs have more addresses to keep, and would spill.
constexpr int kResidentThreads = 640;
static_assert(kResidentThreads >= kMostThreads);

template <bool Split>
__global__ void __launch_bounds__(Split ? kMostThreads : kResidentThreads, 1)
    norm_rope_backward_kernel(const __grid_constant__ BackwardParams b) {
  const Params& p = b.forward;
  const int part = static_cast<int>(blockIdx.x) / b.groups;
  const int group = static_cast<int>(blockIdx.x) % b.groups;
  const int first_head = group * (static_cast<int>(blockDim.x) / p.head_threads);
  Values share;
  int2 next = p.token(part);
#pragma unroll 1
  for (std::int64_t index = part; index < p.all_tokens; index += b.parts) {
    const int2 token = next;
    // Few threads fit a multiprocessor, so memory stays busy only if they ask a token ahead.
    next = p.token(index + b.parts);
    if (index + b.parts < p.all_tokens) Pairs<Split>(p, next, first_head).prefetch(p.x, b.out_grad);
    backward_token<Split>(b, token, group, share);
  }
  if (b.shares.exist()) Pairs<Split>(p, {0, part}, first_head).store(b.shares, share);
}

/// A thread block sums this many columns: one sector of each row.
constexpr int kColumns = 8;
constexpr int kSumThreads = 1024;

/// Sums the columns of `shares`, which is [rows, columns], into the channels of `sums`.
__global__ void __launch_bounds__(kSumThreads)
    sum_shares_kernel(const float* shares, std::int64_t rows, std::int64_t columns, View sums) {
  __shared__ float of_threads[kSumThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const std::int64_t column = std::int64_t{blockIdx.x} * kColumns + thread % kColumns;
  float sum = 0;
  if (column < columns) {
#pragma unroll 8
    for (std::int64_t row = thread / kColumns; row < rows; row += kSumThreads / kColumns) {
      sum += shares[row * columns + column];
    }
  }
  for (int half = kSumThreads / 2; half >= kColumns; half /= 2) {
    if (thread >= half && thread < 2 * half) of_threads[thread] = sum;
    __syncthreads();
    if (thread < half) sum += of_threads[thread + half];
  }
  if (thread >= kColumns || column >= columns) return;
  with_float_type(sums.dtype, [&]<class T>(T) {
    static_cast<T*>(sums.data)[column * sums.channel_stride] = static_cast<T>(sum);
  });
}

}  // namespace

void norm_rope_backward(const detail::NormRopeBackwardArgs& args, int multiprocessors,
                        cudaStream_t stream) {
  const Params forward(args.forward);
  const auto kernel =
      args.forward.split_pairs ? norm_rope_backward_kernel<true> : norm_rope_backward_kernel<false>;
  const int threads = forward.threads();
  const int groups = std::max(ceil_div(forward.heads, threads / forward.head_threads), 1);
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, 0),
        "asking how many thread blocks fit");
  // As many as run at once, so that none is left to run alone.
  const int parts = std::min(std::max(resident * multiprocessors / groups, 1), args.most_parts);
  const BackwardParams params{.forward = forward,
                              .out_grad = Runs(args.out_grad, forward.whole_runs),
                              .shares = Runs(args.shares, forward.whole_runs),
                              .parts = parts,
                              .groups = groups};
  launch(kernel, std::int64_t{parts} * groups, threads, 0, stream, params);
  if (args.weight_grad.data == nullptr) return;
  const auto [rows, columns] = detail::shares_to_sum(args.forward, parts);
  launch(sum_shares_kernel, ceil_div<std::int64_t>(columns, kColumns), kSumThreads, 0, stream,
         static_cast<const float*>(args.shares.data), rows, columns, args.weight_grad);
}

}  // namespace fovea::cuda

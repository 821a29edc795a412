// Sorts a dense mask's blocks into those that it hides, those that it leaves alone, and the rest.
#include "cuda/device.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kWarps = 8;
/// Rows that a warp reads before it asks whether it has seen enough.
constexpr int kRows = 8;

struct Params {
  detail::MaskView mask;
  MaskBlocks::Word* words;
  int heads, query_blocks, row_words, queries, keys;
};

/// One block, by a warp, as a word whose bits are 0 or 1.
template <class T>
FOVEA_INLINE MaskBlocks::Word classify(const Params& p, const T* rows, int count, int block) {
  // Past the mask's edge, its last row and column stand in.
  const auto column = [&](int key) {
    return min(block * kBlock + key, p.keys - 1) * p.mask.key_stride;
  };
  const T* const columns[2] = {rows + column(lane()), rows + column(kWarp + lane())};
  bool seen = false;
  bool marked = false;
  for (int first = 0; first < count && !(seen && marked); first += kRows) {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const T value = columns[i % 2][min(first + i / 2, count - 1) * p.mask.query_stride];
      if constexpr (std::is_integral_v<T>) {
        seen |= value != 0;
        marked |= value == 0;
      } else {
        seen |= static_cast<float>(value) != -INFINITY;
        marked |= static_cast<float>(value) != 0;
      }
    }
    seen = any_lane(seen);
    marked = any_lane(marked);
  }
  return {seen ? 1U : 0U, marked ? 1U : 0U};
}

/// A thread block writes one word.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) classify_kernel(const __grid_constant__ Params p) {
  __shared__ MaskBlocks::Word parts[kWarps];
  const auto first_block = static_cast<int>(blockIdx.x % p.row_words) * kWarp;
  const auto query = static_cast<int>(blockIdx.x / p.row_words % p.query_blocks) * kBlock;
  const unsigned head = blockIdx.x / p.row_words / p.query_blocks;
  const T* rows = static_cast<const T*>(p.mask.data) + head / p.heads * p.mask.batch_stride +
                  head % p.heads * p.mask.head_stride + query * p.mask.query_stride;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  MaskBlocks::Word word{};
  for (int bit = warp; bit < kWarp && (first_block + bit) * kBlock < p.keys; bit += kWarps) {
    const auto own = classify(p, rows, min(p.queries - query, kBlock), first_block + bit);
    word = {word.seen | own.seen << bit, word.marked | own.marked << bit};
  }
  if (lane() == 0) parts[warp] = word;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (const MaskBlocks::Word& part : parts)
    word = {word.seen | part.seen, word.marked | part.marked};
  p.words[blockIdx.x] = word;
}

auto kernel_for(DType dtype) {
  if (dtype == DType::kBool) return classify_kernel<std::uint8_t>;
  if (dtype == DType::kBFloat16) return classify_kernel<__nv_bfloat16>;
  return dtype == DType::kFloat16 ? classify_kernel<__half> : classify_kernel<float>;
}

}  // namespace

void classify_mask(const detail::Problem& problem, const detail::MaskView& mask,
                   const MaskBlocks& blocks, cudaStream_t stream) {
  const detail::Shape size = mask_words(problem);
  launch(kernel_for(mask.dtype), size.batch * size.heads * size.tokens * size.head_dim,
         kWarps * kWarp, 0, stream,
         Params{.mask = mask,
                .words = blocks.words,
                .heads = static_cast<int>(size.heads),
                .query_blocks = static_cast<int>(size.tokens),
                .row_words = static_cast<int>(size.head_dim),
                .queries = problem.mask_axes.queries ? static_cast<int>(problem.q.tokens) : 1,
                .keys = static_cast<int>(problem.kv.tokens)});
}

}  // namespace fovea::cuda

// Merges results over disjoint key sets, weighting each by its share of the softmax.
#include <algorithm>

#include "cuda/device.cuh"
#include "cuda/stages.hpp"
#include "fovea/attention.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerBlock = kThreads / kWarp;
/// Channels that a lane has in flight.
constexpr int kDepth = 4;

/// The parts travel as a kernel argument, so a CUDA graph keeps them.
template <std::size_t Capacity>
struct Parts {
  detail::Result at[Capacity];
  int count;
};

/// A warp merges one row.
template <std::size_t Capacity>
FOVEA_INLINE void merge_row(const Parts<Capacity>& parts, const detail::Result& merged,
                            std::int64_t batch, std::int64_t token, std::int64_t head,
                            int head_dim) {
  const auto lse = [&](int part) { return parts.at[part].lse.at(batch, token, head); };
  float top = detail::kNoScore;
  for (int part = 0; part < parts.count; ++part) top = max_or_nan(top, lse(part));
  float total = 0;
  for (int part = 0; part < parts.count; ++part) total += expf(lse(part) - top);

  for (int first = lane(); first < head_dim; first += kDepth * kWarp) {
    float sums[kDepth] = {};
    for (int part = 0; part < parts.count; ++part) {
      if (lse(part) == -INFINITY) continue;
      const float weight = expf(lse(part) - top) / total;
      const View& from = parts.at[part].out;
      const std::int64_t row = from.offset(batch, token, head);
      with_float_type(from.dtype, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          const int channel = min(first + i * kWarp, head_dim - 1);
          const T value = static_cast<const T*>(from.data)[row + channel * from.channel_stride];
          sums[i] = fmaf(weight, static_cast<float>(value), sums[i]);
        }
      });
    }
    const auto store = [&]<class T>(T) {
      T* row = static_cast<T*>(merged.out.data) + merged.out.offset(batch, token, head);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int channel = first + i * kWarp;
        if (channel < head_dim) row[channel * merged.out.channel_stride] = static_cast<T>(sums[i]);
      }
    };
    if (merged.out.dtype == DType::kFloat8E4M3) {
      store(__nv_fp8_e4m3{});
    } else {
      with_float_type(merged.out.dtype, store);
    }
  }
  if (lane() == 0 && merged.lse.data != nullptr) {
    merged.lse.at(batch, token, head) = top + logf(total);
  }
}

template <std::size_t Capacity>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ Parts<Capacity> parts, detail::Result merged,
                 detail::Shape shape) {
  const std::int64_t rows = shape.batch * shape.tokens * shape.heads;
  for (std::int64_t row = std::int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / kWarp;
       row < rows; row += std::int64_t{gridDim.x} * kRowsPerBlock) {
    const std::int64_t position = row / shape.heads;
    merge_row(parts, merged, position / shape.tokens, position % shape.tokens, row % shape.heads,
              static_cast<int>(shape.head_dim));
  }
}

template <std::size_t Capacity>
void launch_merge(std::span<const detail::Result> list, const detail::Shape& shape,
                  const detail::Result& merged, cudaStream_t stream) {
  constexpr std::int64_t kMostBlocks = 1 << 30;
  Parts<Capacity> parts{.at = {}, .count = static_cast<int>(list.size())};
  std::ranges::copy(list, parts.at);
  const auto blocks =
      ceil_div<std::int64_t>(shape.batch * shape.tokens * shape.heads, kRowsPerBlock);
  launch(merge_kernel<Capacity>, std::min(blocks, kMostBlocks), kThreads, 0, stream, parts, merged,
         shape);
}

}  // namespace

void merge(std::span<const detail::Result> parts, const detail::Shape& shape,
           const detail::Result& merged, cudaStream_t stream) {
  constexpr std::size_t kFewParts = 8;  // A small argument launches faster.
  if (parts.size() <= kFewParts) return launch_merge<kFewParts>(parts, shape, merged, stream);
  return launch_merge<kMaxParts>(parts, shape, merged, stream);
}

}  // namespace fovea::cuda

// Sorts a batch entry's tokens into its sinks, its other tokens and its padding, as one thread
// block.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"
#include "cuda/order/clusters.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kPerThread = 8;

/// Counts sinks in the low half, and other tokens that are present in the high one.
using Counts = std::uint64_t;
constexpr Counts kSink = 1, kOther = Counts{1} << 32;

__global__ void __launch_bounds__(kThreads)
    parts_kernel(ClusterSide side, const __grid_constant__ detail::SinkRanges sinks,
                 const __grid_constant__ detail::PrepareArgs args, KeySpan* spans) {
  using Reduce = cub::BlockReduce<Counts, kThreads>;
  using Scan = cub::BlockScan<Counts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Reduce::TempStorage reduce_storage;
  __shared__ Scan::TempStorage scan_storage;

  const int batch = static_cast<int>(blockIdx.x);
  const int length = detail::request_length(batch, args.lengths, args.k_map.offsets,
                                            args.sequences.pool, side.tokens);
  const detail::MaskView& mask = args.key_mask;
  const auto kind_of = [&](int token) -> Counts {
    const auto* keeps = static_cast<const std::uint8_t*>(mask.data);
    if (token >= length) return 0;
    if (keeps != nullptr && keeps[batch * mask.batch_stride + token * mask.key_stride] == 0)
      return 0;
    return sinks.has(token) ? kSink : kOther;
  };

  Counts all = 0;
#pragma unroll 4
  for (int token = static_cast<int>(threadIdx.x); token < length; token += kThreads)
    all += kind_of(token);
  all = Reduce(reduce_storage).Sum(all);
  if (threadIdx.x == 0) {
    const int present = static_cast<int>(all % kOther + all / kOther);
    side.parts[batch] = {static_cast<int>(all % kOther), present, side.tokens};
    if (spans != nullptr) {
      spans[batch] = {
          .end = present, .length = length < 0 ? KeySpan::kInvalid : present, .counted = present};
    }
  }

  __syncthreads();
  const detail::Parts parts = side.parts[batch];
  int* order = side.first_order + side.start_of(batch);
  Counts earlier = 0;
  for (int start = 0; start < side.tokens; start += kThreads * kPerThread) {
    const int first = start + static_cast<int>(threadIdx.x) * kPerThread;
    Counts kinds[kPerThread];
    Counts before[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) kinds[i] = kind_of(first + i);
    __syncthreads();
    Scan(scan_storage).ExclusiveSum(kinds, before, all);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const auto of_sinks = static_cast<int>((earlier + before[i]) % kOther);
      const auto of_others = static_cast<int>((earlier + before[i]) / kOther);
      int slot = parts.present + first + i - of_sinks - of_others;
      if (kinds[i] != 0) slot = kinds[i] == kSink ? of_sinks : parts.sinks + of_others;
      if (first + i < side.tokens) order[slot] = first + i;
    }
    earlier += all;
  }
}

}  // namespace

void sort_into_parts(const Clusters& clusters, const detail::SinkRanges& sinks,
                     const detail::PrepareArgs& args, KeySpan* spans, cudaStream_t stream) {
  launch(parts_kernel, clusters.batch, kThreads, 0, stream, clusters.sides[Clusters::kKeys], sinks,
         args, spans);
}

}  // namespace fovea::cuda

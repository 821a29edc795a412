// Turns lengths and a key mask into what a key walk reads: a span, biases and block flags.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 1024;

struct Extent {
  int begin, end;
  float top_bias;
};

FOVEA_INLINE float key_bias(const detail::MaskView& mask, int batch, int token) {
  if (mask.data == nullptr) return 0;
  const std::int64_t index = batch * mask.batch_stride + token * mask.key_stride;
  if (mask.dtype == DType::kInt32) {
    return static_cast<const std::int32_t*>(mask.data)[index] > 0 ? 0 : -INFINITY;
  }
  if (mask.dtype != DType::kBool) {
    return detail::mask_bias(load_float(mask.data, mask.dtype, index));
  }
  return static_cast<const std::uint8_t*>(mask.data)[index] != 0 ? 0 : -INFINITY;
}

/// Writes the biases and flags of this warp's blocks. Returns the extent of this thread's keys.
FOVEA_INLINE Extent write_blocks(const Keys& keys, const detail::MaskView& mask, int batch,
                                 int length) {
  Extent extent{.begin = length, .end = 0, .top_bias = -INFINITY};
#pragma unroll 2
  for (int block = static_cast<int>(threadIdx.x) / kWarp; block < keys.blocks;
       block += kThreads / kWarp) {
    unsigned flags = 0;
    int kept_end = 0;
#pragma unroll
    for (int half = 0; half < kBlock / kWarp; ++half) {
      const int token = block * kBlock + half * kWarp + lane();
      const int own = keys.order.exists() && token < keys.tokens ? keys.order.tokens[token] : token;
      const float bias = own >= 0 && own < length ? key_bias(mask, batch, own) : -INFINITY;
      keys.block_bias(batch, 0)[token] = bias;
      if (bias == -INFINITY) {
        flags |= kDrops;
      } else {
        kept_end = half * kWarp + lane() + 1;
        if (bias != 0) flags |= kBiased;
        extent = {min(extent.begin, token), token + 1, max_or_nan(extent.top_bias, bias)};
      }
    }
    kept_end = __reduce_max_sync(kAllLanes, kept_end);
    flags = __reduce_or_sync(kAllLanes, flags) | (kept_end > 0 ? 0 : kBiased) |
            (kBlock - kept_end) << kTrailingShift;
    if (lane() == 0) keys.flags[std::int64_t{batch} * keys.blocks + block] = flags;
  }
  return extent;
}

/// Whether this thread's share of a request's pages lies in the pool.
FOVEA_INLINE bool pages_exist(const detail::PrepareArgs& args, int batch, int length) {
  if (args.k_map.table == nullptr) return true;
  const auto exists = [&](int page) { return page >= 0 && page < args.sequences.pool.batch; };
  bool all = true;
  for (int column = static_cast<int>(threadIdx.x);
       column < ceil_div(length, args.k_map.page_size.tokens()); column += kThreads) {
    all &= exists(args.k_map.page(batch, column)) && exists(args.v_map.page(batch, column));
  }
  return all;
}

/// One thread block to a batch entry.
__global__ void __launch_bounds__(kThreads)
    route_kernel(Keys keys, const __grid_constant__ detail::PrepareArgs args) {
  using ExtentReduce = cub::BlockReduce<Extent, kThreads>;
  using CountReduce = cub::BlockReduce<int, kThreads>;
  __shared__ ExtentReduce::TempStorage extent_storage;
  __shared__ CountReduce::TempStorage count_storage;

  const int batch = static_cast<int>(blockIdx.x);
  const int length = detail::request_length(batch, args.lengths, args.k_map.offsets,
                                            args.sequences.pool, keys.tokens);
  const KeySpan invalid{.length = KeySpan::kInvalid};
  const bool valid = __syncthreads_and(length >= 0 && pages_exist(args, batch, length)) != 0;
  if (!valid || keys.bias == nullptr) {
    const KeySpan prefix{.end = length, .length = length, .counted = length};
    if (threadIdx.x == 0) keys.spans[batch] = valid ? prefix : invalid;
    return;
  }

  const Extent extent = ExtentReduce(extent_storage)
                            .Reduce(write_blocks(keys, args.key_mask, batch, length),
                                    [](const Extent& a, const Extent& b) {
                                      return Extent{min(a.begin, b.begin), max(a.end, b.end),
                                                    max_or_nan(a.top_bias, b.top_bias)};
                                    });
  if (threadIdx.x == 0) {
    const KeySpan kept{.begin = min(extent.begin, extent.end),
                       .end = extent.end,
                       .length = length,
                       .least_bias = extent.top_bias - detail::kPaddingBias};
    // A bias of +inf or NaN has no softmax.
    keys.spans[batch] = extent.top_bias < INFINITY ? kept : invalid;
  }
  __syncthreads();

  const KeySpan span = keys.spans[batch];
  int counted = 0;
#pragma unroll 4
  for (int token = static_cast<int>(threadIdx.x); token < span.end; token += kThreads) {
    counted += keys.role(span, batch, token) == KeyRole::kCounted ? 1 : 0;
  }
  counted = CountReduce(count_storage).Sum(counted);
  if (threadIdx.x == 0) keys.spans[batch].counted = counted;
}

/// One thread block.
__global__ void __launch_bounds__(kThreads) shelve_kernel(Shelf shelf, KeySpan* spans) {
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const std::int64_t room = std::int64_t{shelf.blocks} * kBlock;
  std::int64_t taken = 0;
  for (int start = 0; start < shelf.requests; start += kThreads) {
    const int index = start + static_cast<int>(threadIdx.x);
    const bool real = index < shelf.requests;
    const std::int64_t tokens = real ? detail::round_up(spans[index].end, Shelf::kStepKeys) : 0;
    std::int64_t first = 0;
    std::int64_t total = 0;
    Scan(storage).ExclusiveSum(tokens, first, total);
    first += taken;
    taken += total;
    if (real) shelf.firsts[index] = static_cast<int>(min(first, room));
    if (tokens > 0 && first + tokens > room) spans[index] = {.length = KeySpan::kInvalid};
    __syncthreads();
  }
}

}  // namespace

void shelve_keys(const Shelf& shelf, KeySpan* spans, cudaStream_t stream) {
  launch(shelve_kernel, 1, kThreads, 0, stream, shelf, spans);
}

void route_keys(const Keys& keys, int batch, const detail::PrepareArgs& args, cudaStream_t stream) {
  launch(route_kernel, batch, kThreads, 0, stream, keys, args);
}

}  // namespace fovea::cuda

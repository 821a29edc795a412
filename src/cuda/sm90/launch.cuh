// Fills in the kernel's parameters and launches it.
#pragma once

#include <algorithm>

#include "cuda/sm90/exact.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/quantized.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {

inline ExactOperands exact_operands(const Call& call) {
  const detail::Shape kv = shape_of(call.problem.kv);
  return {.q = tensor_map(call.args.q, call.problem.q),
          .k = tensor_map(call.args.k, kv),
          .v = tensor_map(call.args.v, kv),
          .scale = call.problem.scale * detail::kLog2E};
}

inline QuantizedOperands quantized_operands(const Call& call) {
  const KvFormat& format = call.problem.kv;
  // A dropped key is stored as the mean key, with no weight. Where every row sees all the kept
  // keys and nothing is added to their scores, the best of those scores at least as high as it
  // does, so it needs no masking at all.
  const bool drops_are_inert =
      format.smooth_k && format.key_mask == KeyMask::kBoolean && !call.problem.causal;
  return {.q = call.scratch.quantized,
          .shifts = call.scratch.shifts,
          .kv = call.kv.quantized,
          .kv_heads = static_cast<int>(format.heads),
          // The accumulator loses in proportion to its size, which V's mean makes far larger.
          .window = format.smooth_v ? 16 : 4,
          .byte_weights = uses_byte_weights(call.problem),
          .exp2_flags = drops_are_inert ? kMaskFlags & ~kDrops : kMaskFlags};
}

template <class Format, class Modifier>
void launch_loop(const Call& call, const typename Format::Operands& operands) {
  constexpr int kTileRows = Format::kTiling.groups * kBlock;
  constexpr int kSharedBytes = sizeof(SharedMemory<Format>);
  const detail::Shape& q = call.problem.q;
  const detail::Result& result = call.args.result;
  const int queries = static_cast<int>(q.tokens);
  const int row_tiles = ceil_div(queries, kTileRows);
  const int tiles = static_cast<int>(q.batch * q.heads) * Format::kSlices * row_tiles;
  const typename Format::P params{
      .operands = operands,
      .schedule = {.queries = queries,
                   .heads = static_cast<int>(q.heads),
                   .heads_per_kv = static_cast<int>(q.heads / call.problem.kv.heads),
                   .tile_rows = kTileRows,
                   .row_tiles = row_tiles,
                   .slices = Format::kSlices,
                   .tiles = tiles},
      .walk = {.keys = call.kv.keys, .queries = queries, .causal = call.problem.causal},
      .modifier = {.mask = call.args.dense_mask, .keys = call.kv.keys.tokens},
      .store = {.result = result,
                .head_dim = static_cast<int>(q.head_dim),
                .vectorized = is_vectorized(result.out, q.head_dim, 8)}};

  const auto kernel = attend_kernel<Format, RangeWalk<Format::kTiling.blocks>, Modifier>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory");
  launch(kernel, std::min(tiles, call.multiprocessors), kThreads<Format>, kSharedBytes, call.stream,
         params);
}

template <DType Type>
void attend_exact(const Call& call) {
  using T = std::conditional_t<Type == DType::kFloat16, __half, __nv_bfloat16>;
  const ExactOperands operands = exact_operands(call);
  with_head_dim(call.problem.q.head_dim, [&]<int D>() {
    if (call.problem.dense_mask) {
      return launch_loop<Exact<T, exact_tiling(D, true)>, DenseMask>(call, operands);
    }
    return launch_loop<Exact<T, exact_tiling(D, false)>, Unmodified>(call, operands);
  });
}

template <QkFormat Kind>
void attend_quantized(const Call& call) {
  const QuantizedOperands operands = quantized_operands(call);
  with_head_dim(call.problem.q.head_dim, [&]<int D>() {
    if (call.problem.dense_mask) {
      return launch_loop<Quantized<Kind, quantized_tiling(D, true)>, DenseMask>(call, operands);
    }
    return launch_loop<Quantized<Kind, quantized_tiling(D, false)>, Unmodified>(call, operands);
  });
}

}  // namespace fovea::cuda::sm90

// Fills in the kernel's parameters and launches it.
#pragma once

#include <algorithm>

#include "cuda/attend/routed_walk.cuh"
#include "cuda/attend/skip.cuh"
#include "cuda/sm90/exact.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/mixed.cuh"
#include "cuda/sm90/quantized.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {

inline ExactOperands exact_operands(const Call& call) {
  const detail::Shape kv = shape_of(call.problem.kv);
  const detail::Shape proxies = with_tokens(kv, call.routing.proxies.keys.tokens);
  return {.q = tensor_map(call.args.q, call.problem.q),
          .k = tensor_map(call.args.k, kv),
          .v = tensor_map(call.args.v, kv),
          .k_proxies = tensor_map(call.routing.k_means, proxies),
          .v_proxies = tensor_map(call.routing.v_means, proxies),
          .scale = call.problem.scale * detail::kLog2E};
}

inline QuantizedOperands quantized_operands(const Call& call) {
  const KvFormat& format = call.problem.kv;
  return {.q = call.scratch.quantized,
          .shifts = call.scratch.shifts,
          .kv = call.kv.quantized,
          .proxies = call.routing.proxies.quantized,
          .kv_heads = static_cast<int>(format.heads),
          // The accumulator loses in proportion to its size, which V's mean makes far larger.
          .window = format.smooth_v ? 16 : 4,
          .shared_scales = has_shared_scales(format)};
}

inline StoreParams store_params(const Call& call) {
  const std::int64_t head_dim = call.problem.q.head_dim;
  const Gates& gates = call.routing.gates;
  return {.result = call.args.result,
          .head_dim = static_cast<int>(head_dim),
          .vectorized = is_vectorized(call.args.result.out, head_dim, 8),
          .order = call.kv.keys.order,
          .gates = {.gates = gates,
                    .vectorized = is_vectorized(gates.coarse_gate, head_dim, 8) &&
                                  is_vectorized(gates.fine_gate, head_dim, 8)}};
}

template <class Format, class Modifier>
void launch_loop(const Call& call, const typename Format::Operands& operands) {
  constexpr int kTileRows = Format::kTiling.groups * kBlock;
  constexpr int kSharedBytes = sizeof(SharedMemory<Format>);
  const detail::Shape& q = call.problem.q;
  const int heads = static_cast<int>(q.heads);
  const int queries = static_cast<int>(q.tokens);
  const int row_tiles = ceil_div(queries, kTileRows);
  const int tiles = static_cast<int>(q.batch * q.heads) * Format::kSlices * row_tiles;
  const typename Format::P params{
      .operands = operands,
      .schedule = {.queries = queries,
                   .heads = heads,
                   .heads_per_kv = static_cast<int>(q.heads / call.problem.kv.heads),
                   .tile_rows = kTileRows,
                   .row_tiles = row_tiles,
                   .slices = Format::kSlices,
                   .tiles = tiles},
      .walk = {.keys = call.kv.keys,
               .queries = queries,
               .heads = heads,
               .causal = call.problem.causal,
               .routes = call.routing.routes,
               .proxies = call.routing.proxies.keys,
               .proxy_span = call.routing.proxies.span},
      .modifier = {.keys = call.kv.keys,
                   .mask = call.args.dense_mask,
                   .skip_factor = call.problem.sparse.skip_factor,
                   .visited = call.visited,
                   .heads = heads,
                   .query_blocks = ceil_div(queries, kBlock)},
      .store = store_params(call)};

  constexpr Tiling kTiling = Format::kTiling;
  using Walk =
      std::conditional_t<kTiling.routed(), RoutedWalk<kTiling.blocks>, RangeWalk<kTiling.blocks>>;
  const auto kernel = attend_kernel<Format, Walk, Modifier>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory");
  // Along routes the GPU deals out the tiles itself. They then start in order, whatever their
  // lengths, so those that run together want the keys of one head, which just fit the L2 cache.
  const int blocks = kTiling.routed() ? tiles : std::min(tiles, call.multiprocessors);
  launch(kernel, blocks, kThreads<Format>, kSharedBytes, call.stream, params);
}

/// Launches the variant that a call needs of `Format<tiling>`, where `Tiles` gives dense tilings.
template <template <Tiling> class Format, auto Tiles, class Operands>
void launch_variant(const Call& call, const Operands& operands) {
  using Kind = detail::Sparsity::Kind;
  with_head_dim(call.problem.q.head_dim, [&]<int D>() {
    if constexpr (D <= kMaxSparseHeadDim) {
      constexpr Tiling kRouted = routed_tiling(D, std::is_same_v<Operands, QuantizedOperands>);
      const Kind kind = call.problem.sparse.kind;
      if (kind == Kind::kSkip)
        return launch_loop<Format<Tiles(D, false)>, SkipVote>(call, operands);
      if (kind != Kind::kDense) return launch_loop<Format<kRouted>, Unmodified>(call, operands);
    }
    if (call.problem.dense_mask)
      return launch_loop<Format<Tiles(D, true)>, DenseMask>(call, operands);
    return launch_loop<Format<Tiles(D, false)>, Unmodified>(call, operands);
  });
}

template <DType Type>
struct ExactOf {
  template <Tiling Tiles>
  using Format = Exact<std::conditional_t<Type == DType::kFloat16, __half, __nv_bfloat16>, Tiles>;
};

template <QkFormat Kind>
struct QuantizedOf {
  template <Tiling Tiles>
  using Format = Quantized<Kind, Tiles>;
  template <Tiling Tiles>
  using MixedFormat = Mixed<Kind, Tiles>;
};

template <DType Type>
void attend_exact(const Call& call) {
  launch_variant<ExactOf<Type>::template Format, exact_tiling>(call, exact_operands(call));
}

template <QkFormat Kind>
void attend_quantized(const Call& call) {
  launch_variant<QuantizedOf<Kind>::template Format, quantized_tiling>(call,
                                                                       quantized_operands(call));
}

template <QkFormat Kind>
void attend_mixed(const Call& call) {
  launch_variant<QuantizedOf<Kind>::template MixedFormat, mixed_tiling>(call,
                                                                        quantized_operands(call));
}

}  // namespace fovea::cuda::sm90

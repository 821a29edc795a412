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

template <class Format, class Modifier>
void launch_loop(const Call& call, const typename Format::Operands& operands) {
  constexpr Tiling kTiling = Format::kTiling;
  using Walk =
      std::conditional_t<kTiling.routed(), RoutedWalk<kTiling.blocks>, RangeWalk<kTiling.blocks>>;
  const auto params = loop_params(call, operands, kTiling.groups * kBlock, Format::kSlices);
  const int tiles = params.schedule.tiles;
  // Along routes the GPU deals out the tiles itself. They then start in order, whatever their
  // lengths, so those that run together want the keys of one head, which just fit the L2 cache.
  const int blocks = kTiling.routed() ? tiles : std::min(tiles, call.multiprocessors);
  launch_loop_kernel(attend_kernel<Format, Walk, Modifier>, blocks, kThreads<Format>,
                     sizeof(SharedMemory<Format>), call.stream, params);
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

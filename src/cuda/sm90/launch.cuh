// Fills in the kernel's parameters and launches it.
#pragma once

#include <algorithm>

#include "cuda/attend/routed_walk.cuh"
#include "cuda/sm90/exact.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/mixed.cuh"
#include "cuda/sm90/quantized.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {

inline ExactOperands exact_operands(const Call& call) {
  const detail::Problem& problem = call.problem;
  const detail::Sequences& sequences = problem.sequences;
  const bool mapped = sequences.ragged() && problem.kv.in_place;
  const detail::Shape kv = mapped ? sequences.pool : shape_of(problem.kv);
  const detail::Shape proxies = with_tokens(kv, call.routing.proxies.keys.tokens);
  const bool paged = call.args.k_map.table != nullptr;
  const int box_keys = paged ? std::min(static_cast<int>(kv.tokens), kBlock) : kBlock;
  return {.q = tensor_map(call.args.q, stored_queries(problem)),
          .k = tensor_map(call.args.k, kv, box_keys),
          .v = tensor_map(call.args.v, kv, box_keys),
          .k_proxies = tensor_map(call.routing.k_means, proxies),
          .v_proxies = tensor_map(call.routing.v_means, proxies),
          .k_map = call.args.k_map,
          .v_map = call.args.v_map,
          .mapped = mapped,
          .box_keys = box_keys,
          .scale = softmax_scale(problem, call.args)};
}

template <class Format, class Modifier>
void launch_loop(const Call& call, const typename Format::Operands& operands) {
  constexpr Tiling kTiling = Format::kTiling;
  using Walk =
      std::conditional_t<kTiling.routed(), RoutedWalk<kTiling.blocks>, RangeWalk<kTiling.blocks>>;
  auto params = loop_params(call, operands);
  const int tiles = params.schedule.tiles;
  // Along routes the GPU deals out the tiles itself. They then start in order, whatever their
  // lengths, so those that run together want the keys of one head, which just fit the L2 cache.
  const int blocks = kTiling.routed() ? tiles : std::min(tiles, call.multiprocessors);
  params.schedule.paired = call.problem.causal && tiles >= 4 * blocks;
  launch_loop_kernel(attend_kernel<Format, Walk, Modifier>, blocks, kThreads<Format>,
                     sizeof(SharedMemory<Format>), call.stream, params);
}

/// Launches the variant that a call needs of `Format<tiling>`, where `Tiles` gives the tilings.
template <template <Tiling> class Format, auto Tiles, class Operands>
void launch_variant(const Call& call, const Operands& operands) {
  with_variant<std::is_same_v<Operands, QuantizedOperands>>(
      call.problem, [&]<int D, Variant V, class Modifier>() {
        launch_loop<Format<Tiles(D, V)>, Modifier>(call, operands);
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

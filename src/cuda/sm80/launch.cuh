// Fills in the kernel's parameters and launches it.
#pragma once

#include "cuda/attend/routed_walk.cuh"
#include "cuda/sm80/exact.cuh"
#include "cuda/sm80/kernel.cuh"
#include "cuda/sm80/quantized.cuh"

namespace fovea::cuda::sm80 {

template <class Format, class Modifier, class Operands>
void launch_loop(const Call& call, const Operands& operands) {
  constexpr Tiling kTiling = Format::kTiling;
  using Walk =
      std::conditional_t<kTiling.routed, RoutedWalk<kTiling.blocks>, RangeWalk<kTiling.blocks>>;
  launch_loop_kernel(attend_kernel<Format, Walk, Modifier>, kThreads, sizeof(SharedMemory<Format>),
                     call.stream, loop_params(call, operands));
}

/// Launches the variant of `Formats::Of<tiling>` that a call needs.
template <class Formats, class Operands>
void launch_variant(const Call& call, const Operands& operands) {
  with_variant<std::is_same_v<Operands, QuantizedOperands>>(
      call.problem, [&]<int D, Variant V, class Modifier>() {
        launch_loop<typename Formats::template Of<tiling_of(D, V)>, Modifier>(call, operands);
      });
}

template <DType Type>
struct ExactFormats {
  template <Tiling Tiles>
  using Of = Exact<std::conditional_t<Type == DType::kFloat16, __half, __nv_bfloat16>, Tiles>;
};

template <QkFormat Kind, PvFormat Pv>
struct QuantizedFormats {
  template <Tiling Tiles>
  using Of = Quantized<Kind, Pv, Tiles>;
};

template <DType Type>
void attend_exact(const Call& call) {
  launch_variant<ExactFormats<Type>>(
      call, ExactOperands{.q = call.args.q,
                          .k = call.args.k,
                          .v = call.args.v,
                          .k_proxies = call.routing.k_means,
                          .v_proxies = call.routing.v_means,
                          .k_map = call.args.k_map,
                          .v_map = call.args.v_map,
                          .scale = softmax_scale(call.problem, call.args)});
}

template <QkFormat Kind, PvFormat Pv>
void attend_quantized(const Call& call) {
  launch_variant<QuantizedFormats<Kind, Pv>>(call, quantized_operands(call));
}

}  // namespace fovea::cuda::sm80

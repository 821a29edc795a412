// Compiles and launches the kernels of one number format, which the build names in FOVEA_NUMBERS.
#include "cuda/sm90/exact.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/mixed.cuh"
#include "cuda/sm90/quantized.cuh"
#include "cuda/sm90/schedule.hpp"
#include "cuda/sm90/shared_walk.cuh"

namespace fovea::cuda::sm90 {

template <Numbers N, Tiling Tiles>
using FormatOf = Switch<N, Case<Numbers::kBf16, Exact<__nv_bfloat16, Tiles>>,
                        Case<Numbers::kFp16, Exact<__half, Tiles>>,
                        Case<Numbers::kInt8Fp8, Quantized<QkFormat::kInt8, Tiles>>,
                        Case<Numbers::kFp8Fp8, Quantized<QkFormat::kFp8, Tiles>>,
                        Case<Numbers::kInt8Fp16, Mixed<QkFormat::kInt8, Tiles>>,
                        Case<Numbers::kFp8Fp16, Mixed<QkFormat::kFp8, Tiles>>>;

template <Kernel K>
void launch_kernel(const LoopInput& in) {
  constexpr Tiling kTiling = tiling_of(K);
  using Format = FormatOf<K.numbers, kTiling>;
  using InOrder = std::conditional_t<K.variant == Variant::kGeneral && !K.gathers,
                                     MaskedWalk<kTiling.blocks>, RangeWalk<kTiling.blocks>>;
  using Walk =
      std::conditional_t<kTiling.routed, SharedWalk<kTiling.blocks, kTiling.groups>, InOrder>;
  const Schedule schedule = persistent_schedule(in.problem, in.division, in.scratch.requests,
                                                kTiling, in.multiprocessors);
  launch_loop_kernel(attend_kernel<Format, Walk, ModifierOf<K.variant>>, threads_of(kTiling),
                     sizeof(SharedMemory<Format>), in.stream,
                     loop_params(in, Format::Source::operands(in), schedule));
}

template <Numbers N>
void attend_in(Kernel kernel, const LoopInput& in) {
  with_kernel<N, widest_head>(kernel, [&]<Kernel K>() {
    if constexpr (may_gather(K)) {
      if (kernel.gathers) return launch_kernel<Kernel{N, K.head_dim, K.variant, true}>(in);
    }
    launch_kernel<K>(in);
  });
}

template void attend_in<Numbers::FOVEA_NUMBERS>(Kernel kernel, const LoopInput& in);

}  // namespace fovea::cuda::sm90

// Compiles and launches the kernels of one number format, which the build names in FOVEA_NUMBERS.
#include "cuda/sm80/exact.cuh"
#include "cuda/sm80/kernel.cuh"
#include "cuda/sm80/mixed.cuh"
#include "cuda/sm80/quantized.cuh"

namespace fovea::cuda::sm80 {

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
  using Walk = Switch<K.variant, Case<Variant::kPlain, RangeWalk<kTiling.blocks>>,
                      Case<Variant::kGeneral, MaskedWalk<kTiling.blocks>>,
                      Case<Variant::kSkip, RangeWalk<kTiling.blocks>>,
                      Case<Variant::kRouted, RoutedWalk<kTiling.blocks>>>;
  static_assert(!K.desktop || K.head_dim > 128 || K.variant == Variant::kSkip ||
                    2 * (sizeof(SharedMemory<typename Format::Source>) + 1024) <= 100 * 1024,
                "two thread blocks must fit a desktop GPU, each beside the system's KiB");
  const Schedule schedule = schedule_of(in.problem, in.division, in.scratch.requests);
  launch_loop_kernel(attend_kernel<Format, Walk, ModifierOf<K.variant>>, kThreads,
                     sizeof(SharedMemory<typename Format::Source>), in.stream,
                     loop_params(in, Format::Source::operands(in), schedule));
}

template <Numbers N>
void attend_in(Kernel kernel, const LoopInput& in) {
  with_kernel<N, widest_head>(kernel, [&]<Kernel K>() {
    // Most have the same tiling either way, and are then one kernel.
    if (kernel.desktop) return launch_kernel<Kernel{N, K.head_dim, K.variant, false, true}>(in);
    launch_kernel<K>(in);
  });
}

template void attend_in<Numbers::FOVEA_NUMBERS>(Kernel kernel, const LoopInput& in);

}  // namespace fovea::cuda::sm80

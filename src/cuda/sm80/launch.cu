// Compiles and launches the kernels of one number format, which the build names in FOVEA_NUMBERS.
#include "cuda/sm80/exact.cuh"
#include "cuda/sm80/kernel.cuh"
#include "cuda/sm80/quantized.cuh"

namespace fovea::cuda::sm80 {

template <Numbers N, Tiling Tiles>
using FormatOf =
    Switch<N, Case<Numbers::kBf16, Exact<__nv_bfloat16, Tiles>>,
           Case<Numbers::kFp16, Exact<__half, Tiles>>,
           Case<Numbers::kInt8Fp8, Quantized<QkFormat::kInt8, PvFormat::kFp8, Tiles>>,
           Case<Numbers::kFp8Fp8, Quantized<QkFormat::kFp8, PvFormat::kFp8, Tiles>>,
           Case<Numbers::kInt8Fp16, Quantized<QkFormat::kInt8, PvFormat::k16Bit, Tiles>>,
           Case<Numbers::kFp8Fp16, Quantized<QkFormat::kFp8, PvFormat::k16Bit, Tiles>>>;

template <Kernel K>
void launch_kernel(const LoopInput& in) {
  constexpr Tiling kTiling = tiling_of(K);
  using Format = FormatOf<K.numbers, kTiling>;
  using Walk = WalkOf<kTiling.routed, kTiling.blocks>;
  const Schedule schedule = schedule_of(in.problem, in.division, in.scratch.requests);
  launch_loop_kernel(attend_kernel<Format, Walk, ModifierOf<K.variant>>, kThreads,
                     sizeof(SharedMemory<typename Format::Source>), in.stream,
                     loop_params(in, Format::Source::operands(in), schedule));
}

template <Numbers N>
void attend_in(const LoopInput& in) {
  with_kernel<N, widest_head>(kernel_for(in.problem), [&]<Kernel K>() { launch_kernel<K>(in); });
}

template void attend_in<Numbers::FOVEA_NUMBERS>(const LoopInput& in);

}  // namespace fovea::cuda::sm80

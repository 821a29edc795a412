#include "cuda/loop.hpp"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {
namespace {

bool reads_in_place(const detail::View& view, const detail::Shape& shape) {
  // Only the gathering kernels read E4M3.
  return view.dtype == DType::kFloat8E4M3 ? is_vectorized(view, shape.head_dim, 16)
                                          : tma_can_read(view, shape);
}

void launch(Kernel kernel, const LoopInput& in) {
  with_numbers(kernel.numbers, [&]<Numbers N>() { attend_in<N>(kernel, in); });
}

}  // namespace

Family family() {
  return {.backend = Backend::kSm90,
          .name = "sm90",
          .residents = 1,
          .byte_weights = true,
          .widens_to_fp16 = true,
          .takes_tails = true,
          .widest_head = widest_head,
          .tile_rows = [](Kernel kernel) { return tiling_of(kernel).groups * kBlock; },
          .shared_step_blocks = [](Kernel kernel) { return tiling_of(kernel).blocks; },
          .reads_in_place = reads_in_place,
          .launch = launch,
          .sweep = sweep};
}

}  // namespace fovea::cuda::sm90

#include "cuda/loop.hpp"
#include "cuda/sm80/kernels.hpp"

namespace fovea::cuda::sm80 {
namespace {

bool reads_in_place(const detail::View& view, const detail::Shape& shape) {
  return is_vectorized(view, shape.head_dim, 16);
}

void launch(Kernel kernel, const LoopInput& in) {
  with_numbers(kernel.numbers, [&]<Numbers N>() { attend_in<N>(kernel, in); });
}

}  // namespace

Family family(bool desktop) {
  return {.backend = desktop ? Backend::kSm86 : Backend::kSm80,
          .name = desktop ? "sm86" : "sm80",
          .residents = 2,
          .byte_weights = false,
          .desktop = desktop,
          .widest_head = widest_head,
          .tile_rows = [](Kernel kernel) { return tiling_of(kernel).parts * kBlock; },
          .shared_step_blocks = [](Kernel /*kernel*/) { return 0; },
          .reads_in_place = reads_in_place,
          .launch = launch};
}

}  // namespace fovea::cuda::sm80

#include "cuda/loop.hpp"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {
namespace {

void attend(const LoopInput& in) {
  with_numbers(kernel_for(in.problem).numbers, [&]<Numbers N>() { attend_in<N>(in); });
}

}  // namespace

Family family() {
  return {.backend = Backend::kSm90,
          .name = "sm90",
          .residents = 1,
          .byte_weights = true,
          .widest_head = widest_head,
          .tile_rows = [](Kernel kernel) { return tiling_of(kernel).groups * kBlock; },
          .shared_step_blocks = [](Kernel kernel) { return tiling_of(kernel).blocks; },
          .reads_in_place = tma_can_read,
          .attend = attend,
          .sweep = sweep};
}

}  // namespace fovea::cuda::sm90

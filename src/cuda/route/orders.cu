// The `order` stage: writes the token in each slot, for every head.
#include "cuda/prepare/source.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    write_order_kernel(const __grid_constant__ detail::Ordering order, SlotOrder found, int heads,
                       int slots, int* to) {
  const GridPosition at(blockIdx.x, ceil_div(slots, kThreads), heads);
  const int index = at.part * kThreads + static_cast<int>(threadIdx.x);
  if (index >= slots) return;
  const auto [slot, token] = order.placement(index);
  to[at.flat_head * slots + slot] = found.exists() ? found.of(at.batch, at.head)[slot] : token;
}

}  // namespace

void write_order(const detail::Ordering& order, const SlotOrder& found, const detail::Shape& shape,
                 int* to, cudaStream_t stream) {
  const auto slots = static_cast<int>(order.slots(shape.tokens));
  launch(write_order_kernel, shape.batch * shape.heads * ceil_div(slots, kThreads), kThreads, 0,
         stream, order, found, static_cast<int>(shape.heads), slots, to);
}

}  // namespace fovea::cuda

// Exact attention's only preparation: an aligned copy of a tensor that cannot be read in place.
#include "cuda/prepare/source.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    copy_kernel(Source from, View to, int tokens, int heads, Shelf shelf, const KeySpan* spans) {
  GridPosition at(blockIdx.x, ceil_div(tokens, kBlock), heads);
  auto* rows =
      static_cast<std::uint16_t*>(to.data) + to.offset(at.batch, at.part * kBlock, at.head);
  if (shelf.exists()) at.find_request(shelf, heads);
  const int units = static_cast<int>(to.token_stride) / 8;
  const int first = at.part * kBlock;
  const int end = shelf.exists() ? spans[at.batch].end : tokens;
  const int count = min(kBlock, max(end - first, 0)) * units;
  for (int index = static_cast<int>(threadIdx.x); index < count; index += kThreads) {
    Channels<8> unit[1];
    from.load(unit, at.batch, at.head,
              [&](int) { return int2{first + index / units, index % units * 8}; });
    reinterpret_cast<Channels<8>*>(rows)[index] = unit[0];
  }
}

}  // namespace

void copy_aligned(const View& from, const View& to, const detail::Shape& shape, cudaStream_t stream,
                  const detail::KeyMap& map, const Shelf& shelf, const KeySpan* spans) {
  const int tokens = static_cast<int>(shape.tokens);
  launch(copy_kernel, shape.batch * shape.heads * ceil_div(tokens, kBlock), kThreads, 0, stream,
         Source(from, shape).through(map, to.dtype), to, tokens, static_cast<int>(shape.heads),
         shelf, spans);
}

}  // namespace fovea::cuda

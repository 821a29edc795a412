// The operands of the coarse term's backward pass: sums over the tokens of each tile.
#include "cuda/backward/stages.hpp"
#include "cuda/prepare/source.cuh"

namespace fovea::cuda::backward {
namespace {

constexpr int kWarps = 4;
constexpr int kDepth = 16;

/// A warp has one head of one tile. It takes the mean of `x` over the tokens or, if `Gated`, that
/// of `x * gate` over the slots.
template <class T, int D, bool Gated>
__global__ void __launch_bounds__(kWarps* kWarp)
    pool_kernel(Source x, Source gate, Slots slots, detail::Shape shape, View to) {
  constexpr int N = D / kWarp;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (warp >= shape.batch * shape.tokens * shape.heads) return;
  const GridPosition at(warp, static_cast<int>(shape.tokens), static_cast<int>(shape.heads));
  const int size = slots.tile_blocks * kBlock;
  const int count = slots.tokens_of_tile(at.part);
  const int channel = lane() * N;
  float sums[N] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += kDepth) {
    const auto where = [&](int i) { return int2{at.part * size + first + i, channel}; };
    Channels<N> rows[kDepth];
    Channels<N> gates[kDepth];
    x.load<false>(rows, at.batch, at.head, where);
    if (Gated) gate.load<false>(gates, at.batch, at.head, where);
#pragma unroll
    for (int i = 0; i < kDepth * N; ++i) {
      const float factor = Gated ? gates[i / N].template get<T>(i % N) : 1;
      sums[i % N] = fmaf(rows[i / N].template get<T>(i % N), factor, sums[i % N]);
    }
  }
  if (channel >= to.token_stride) return;
  T* mean = static_cast<T*>(to.data) + to.offset(at.batch, at.part, at.head) + channel;
#pragma unroll
  for (int c = 0; c < N; ++c) {
    mean[c] = static_cast<T>(sums[c] / static_cast<float>(Gated ? size : count));
  }
}

}  // namespace

void pool_tiles(const Slots& slots, const detail::Task& task, const detail::BackwardArgs& args,
                const CoarseWorkspace& to, cudaStream_t stream) {
  const detail::Shape& queries = to.problem.q;
  const detail::Shape keys = shape_of(to.problem.kv);
  const auto source = [&](const View& view) { return Source(view, queries, {slots.tokens}); };
  const auto pool = [&](auto kernel, const View& x, const detail::Shape& shape, const View& means) {
    launch(kernel, ceil_div<std::int64_t>(shape.batch * shape.tokens * shape.heads, kWarps),
           kWarps * kWarp, 0, stream, source(x), source(task.sparse.gate), slots, shape, means);
  };
  with_sparse_type_and_head_dim(to.problem.kv, [&]<class T, int D>() {
    pool(pool_kernel<T, D, false>, task.args.q, queries, to.q);
    pool(pool_kernel<T, D, false>, task.keys.k, keys, to.k);
    pool(pool_kernel<T, D, false>, task.keys.v, keys, to.v);
    pool(pool_kernel<T, D, true>, args.d_out, queries, to.d_out);
  });
}

}  // namespace fovea::cuda::backward

// The means of a method whose blocks are wider than kBlock, or whose keys are centred. They are
// derived from the fp32 means that pooling leaves, so they too are rounded only once.
#include "cuda/prepare/key_bits.cuh"
#include "cuda/prepare/source.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

/// Both views are aligned copies.
struct Joining {
  View from, to;
  /// [head][channel], to subtract; or null.
  float* centres;
  SlotOrder order;
  int slots, heads;
  /// Tokens of `from` to a mean, and tokens of `to` that repeat it.
  int span, copies;

  [[nodiscard]] FOVEA_HOST_DEVICE int blocks() const { return ceil_div(slots, kBlock); }
  [[nodiscard]] FOVEA_HOST_DEVICE int means() const { return ceil_div(blocks(), span); }
  [[nodiscard]] FOVEA_HOST_DEVICE int channels() const {
    return static_cast<int>(from.token_stride);
  }
};

constexpr int kSectorChannels = 8;

/// A warp to a channel of a head, and a thread block to those that share a sector.
__global__ void __launch_bounds__(kSectorChannels* kWarp)
    centre_kernel(const __grid_constant__ Joining p) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kSectorChannels + threadIdx.x / kWarp;
  const float* means = static_cast<const float*>(p.from.data) +
                       index / p.channels() * p.from.head_stride + index % p.channels();
  float centre = 0;
#pragma unroll 8
  for (int block = lane(); block < p.blocks(); block += kWarp) {
    const float share = share_of(min(p.slots - block * kBlock, kBlock), p.slots);
    centre = fmaf(share, means[block * p.channels()], centre);
  }
  centre = warp_sum(centre);
  if (lane() == 0) p.centres[index] = isfinite(centre) ? centre : 0;
}

/// A thread block to a mean, and a thread to a channel.
__global__ void __launch_bounds__(kMaxSparseHeadDim)
    join_kernel(const __grid_constant__ Joining p) {
  const GridPosition at(blockIdx.x, p.means(), p.heads);
  const auto channel = static_cast<int>(threadIdx.x);
  const bool exists = channel < p.channels();
  const int first = at.part * p.span;
  const int end = min(first + p.span, p.blocks());
  const auto tokens_in = [&](int block) {
    return __popcll(QueryBits(p.order, p.slots, nullptr, at.batch, at.head, block).present);
  };
  int count = 0;
  for (int block = first; block < end; ++block) count += tokens_in(block);
  const float* from = static_cast<const float*>(p.from.data) + channel;
  float mean = 0;
  for (int block = first; block < end; ++block) {
    const float share = share_of(tokens_in(block), count);
    if (exists) mean = fmaf(share, from[p.from.offset(at.batch, block, at.head)], mean);
  }
  if (!exists) return;
  if (p.centres != nullptr) mean -= p.centres[at.flat_head * p.channels() + channel];
  with_float_type(p.to.dtype, [&]<class Stored>(Stored) {
    Stored* to = static_cast<Stored*>(p.to.data) + channel;
    for (int copy = 0; copy < p.copies; ++copy) {
      to[p.to.offset(at.batch, at.part * p.copies + copy, at.head)] = static_cast<Stored>(mean);
    }
  });
}

}  // namespace

void derive_means(const RoutedWorkspace& work, cudaStream_t stream) {
  const detail::Problem& problem = work.slotted;
  const auto join = [&](const Joining& p) {
    const std::int64_t heads = problem.q.batch * p.heads;
    if (p.centres != nullptr) {
      launch(centre_kernel, heads * p.channels() / kSectorChannels, kSectorChannels * kWarp, 0,
             stream, p);
    }
    launch(join_kernel, heads * p.means(), kMaxSparseHeadDim, 0, stream, p);
  };
  Joining queries{.from = work.partial.q,
                  .to = work.q_means,
                  .centres = nullptr,
                  .order = work.scratch.order,
                  .slots = static_cast<int>(problem.q.tokens),
                  .heads = static_cast<int>(problem.q.heads),
                  .span = problem.sparse.query_block_size / kBlock,
                  .copies = 1};
  Joining keys{.from = work.partial.k,
               .to = work.routing.k_means,
               .centres = work.partial.centres,
               .order = work.kv.keys.order,
               .slots = static_cast<int>(problem.kv.tokens),
               .heads = static_cast<int>(problem.kv.heads),
               .span = problem.sparse.key_block_size / kBlock,
               .copies = 1};
  join(queries);
  join(keys);
  if (!problem.sparse.coarse) return;
  // The slots are whole tiles, so every copy has its token.
  queries.to = work.rounded_q_means;
  queries.copies = queries.span;
  join(queries);
  keys.from = work.partial.v;
  keys.to = work.routing.v_means;
  keys.centres = nullptr;
  join(keys);
}

}  // namespace fovea::cuda

// Finds where each batch entry's tokens lie, and which of them take part.
#include "cuda/backward/stages.hpp"
#include "cuda/device.cuh"

namespace fovea::cuda::backward {
namespace {

constexpr int kThreads = 256;
constexpr int kFillingBlocks = 128;

/// One side of the call.
struct Extent {
  /// Present for packed requests.
  detail::OffsetsView offsets;
  /// As it lies in memory.
  detail::Shape stored;
  /// The most that an entry may have.
  int slots;

  /// Whether this thread's share of the offsets ascends within the tensor.
  [[nodiscard]] FOVEA_INLINE bool ascends(int batch) const {
    if (offsets.data == nullptr) return true;
    bool all = offsets.at(0) >= 0 && offsets.at(batch) <= stored.tokens;
    for (int i = static_cast<int>(threadIdx.x); i < batch; i += kThreads) {
      all &= offsets.at(i) <= offsets.at(i + 1);
    }
    return all;
  }

  [[nodiscard]] FOVEA_INLINE Run run(int entry) const {
    if (offsets.data == nullptr) {
      return {.first_block = entry * ceil_div(slots, kTileTokens) * kTileBlocks, .tokens = slots};
    }
    const int origin = offsets.at(entry);
    return {.origin = origin,
            .first_block = (origin / kTileTokens + entry) * kTileBlocks,
            .tokens = offsets.at(entry + 1) - origin};
  }

  /// Writes some tokens' rows of a gradient, as the whole grid. A warp takes a row.
  FOVEA_INLINE void fill(const View& gradient, std::int64_t first, std::int64_t end,
                         float value) const {
    for (std::int64_t row = first * stored.heads + (blockIdx.x * kThreads + threadIdx.x) / kWarp;
         row < end * stored.heads; row += kFillingBlocks * kThreads / kWarp) {
      with_float_type(gradient.dtype, [&]<class T>(T) {
        T* to = static_cast<T*>(gradient.data) +
                gradient.offset(0, row / stored.heads, row % stored.heads);
#pragma unroll 1
        for (int channel = lane(); channel < stored.head_dim; channel += kWarp) {
          to[channel * gradient.channel_stride] = static_cast<T>(value);
        }
      });
    }
  }

  FOVEA_INLINE void fill_outside(const View& gradient, int batch, bool malformed) const {
    if (offsets.data == nullptr) return;
    if (malformed) return fill(gradient, 0, stored.tokens, NAN);
    fill(gradient, 0, offsets.at(0), 0);
    fill(gradient, offsets.at(batch), stored.tokens, 0);
  }
};

__global__ void __launch_bounds__(kThreads)
    entries_kernel(Entries entries, Extent queries, Extent keys, Keys masked, View dq, View dk,
                   View dv) {
  const int batch = entries.batch;
  const bool malformed = __syncthreads_and(queries.ascends(batch) && keys.ascends(batch)) == 0;
  queries.fill_outside(dq, batch, malformed);
  keys.fill_outside(dk, batch, malformed);
  keys.fill_outside(dv, batch, malformed);
  for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < batch; i += gridDim.x * kThreads) {
    const int index = static_cast<int>(i);
    Run q{.first_block = index * kTileBlocks};
    Run k = q;
    if (!malformed) {
      q = queries.run(index);
      k = keys.run(index);
    }
    const KeySpan span = masked.span(index);
    const bool valid = !malformed && q.tokens <= queries.slots && span.length != KeySpan::kInvalid;
    if (valid) {
      q.end = q.length = q.tokens;
      k.begin = span.begin;
      k.end = span.end;
      k.length = span.length;
    }
    entries.at[index] = {{q, k}, valid};
  }
}

/// A warp to a block, of which a sheet has a whole number of tiles.
__global__ void __launch_bounds__(kWarp) count_kernel(Slots slots, int blocks) {
  int count = 0;
  for (int slot = lane(); blockIdx.x < blocks && slot < kBlock; slot += kWarp) {
    count += slots.tokens[blockIdx.x * kBlock + slot] >= 0 ? 1 : 0;
  }
  count = warp_sum(count);
  if (lane() == 0) slots.lengths[blockIdx.x] = count;
}

}  // namespace

void find_entries(const Workspace& work, const detail::Task& task, const detail::BackwardArgs& args,
                  cudaStream_t stream) {
  const detail::Problem& problem = task.problem;
  launch(entries_kernel, problem.sequences.ragged() ? kFillingBlocks : 1, kThreads, 0, stream,
         work.entries,
         Extent{task.args.q_offsets, stored_queries(problem), work.slots_of[kQueries]},
         Extent{task.keys.k_map.offsets, stored_keys(problem), work.slots_of[kKeys]}, work.keys,
         args.dq, args.dk, args.dv);
}

void count_slots(const Workspace& work, cudaStream_t stream) {
  launch(count_kernel, detail::round_up(work.keys.blocks, kTileBlocks), kWarp, 0, stream,
         work.slots, work.keys.blocks);
}

}  // namespace fovea::cuda::backward

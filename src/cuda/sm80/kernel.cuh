// The mma.sync attention loop, for every number format, key walk and score modifier.
//
// A thread block of four warps has one tile. A step's values load while its scores are computed,
// and the next step's keys during its softmax and value product. docs/sm80.md has the details.
#pragma once

#include <utility>

#include "cuda/attend/params.cuh"
#include "cuda/sm80/copy.cuh"
#include "cuda/sm80/kernels.hpp"

namespace fovea::cuda::sm80 {

/// The whole thread block starts each load. Keys and values come as the `i`th block of a step.
template <class S>
concept OperandSource = requires(const LoopInput& in, const S::P& p, const S::Placed& tile, int i,
                                 S::StepNotes& notes, std::uint8_t* to) {
  S::operands(in);
  S::place(p, tile);  // Adds what the loads of keys and values need in every step.
  S::load_queries(p, tile, to);
  S::load_keys(p, tile, notes.step, i, to, notes);
  S::load_values(p, tile, notes, i, to);
};

/// An object is one block of queries, and the static members work on all the blocks of a tile.
template <class F, Tiling Tiles = F::Source::kTiling>
concept NumberFormat =
    OperandSource<typename F::Source> &&
    requires(F part, const Tile& tile, F::Scores (&scores)[Tiles.parts],
             F::Weights (&weights)[Tiles.parts], PerRow (&factors)[Tiles.blocks], PerRow peak,
             const F::StepNotes& notes, unsigned flags, const Unmodified& modifier, int first_row,
             const void* operand) {
      bool{F::kRuns};  // False where the architecture being compiled lacks its instructions.
      F::multiply(scores, operand, operand);
      // Masks the scores, which are to be read times `factors`, and gives each row's maximum.
      peak = part.mask(scores[0], factors, flags, notes, modifier, first_row);
      // With a short cut it has `fits`, `make_room` and `weigh`; without, `weigh` does the rest.
      bool{F::kShortCut};
      F::add_values(&part, weights, operand);
      part.finish(tile, true);  // False makes the rows NaN.
    };

template <OperandSource Source>
struct SharedMemory {
  alignas(128) std::uint8_t queries[Source::kTiling.parts][Source::kKeyBlockBytes];
  alignas(128) std::uint8_t keys[Source::kTiling.blocks][Source::kKeyBlockBytes];
  alignas(128) std::uint8_t values[Source::kTiling.blocks][Source::kValueBlockBytes];
  /// Two, because the next step's arrive while this one's are still read.
  Source::StepNotes notes[2];
  /// The loop has no registers to spare for it.
  Source::Placed tile;
};

/// One block of a tile's queries. It may have no rows.
FOVEA_INLINE Tile part_of(Tile tile, int part) {
  tile.first_row += part * kBlock;
  tile.rows = min(tile.rows - part * kBlock, kBlock);
  return tile;
}

template <OperandSource Source, KeyWalk Walk>
FOVEA_INLINE void load_step(const typename Source::P& p, const typename Source::Placed& tile,
                            Walk& walk, int index, SharedMemory<Source>& shared) {
  const Keys& keys = p.walk.keys;
  const Step<Walk::kBlocks> step = walk.step(index);
  auto& notes = shared.notes[index & 1];
  if (threadIdx.x == 0) notes.step = step;
#pragma unroll
  for (int i = 0; i < Walk::kBlocks; ++i)
    Source::load_keys(p, tile, step, i, shared.keys[i], notes);
  if ((step.flags & (kDrops | kBiased)) == 0) return;
  if constexpr (Source::kTiling.routed) {
    if ((step.flags & kProxies) != 0) {
      if (threadIdx.x < kWarp) walk.write_proxy_biases(tile, step, notes.bias, lane());
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < Walk::kBlocks; ++i) {
    const float* bias = keys.block_bias(tile.batch, min(step.blocks[i], keys.blocks - 1));
    copy_bytes<kBlock * sizeof(float)>(notes.bias + i * kBlock, bias);
  }
}

template <NumberFormat Format, KeyWalk Walk, class Modifier, class Source, int... Part>
FOVEA_INLINE void attend_tile(const typename Source::P& p, SharedMemory<Source>& shared,
                              std::integer_sequence<int, Part...> /*parts*/) {
  constexpr int kParts = sizeof...(Part);
  static_assert(kParts == 1 || std::is_same_v<Modifier, Unmodified>);
  if (!p.schedule.has_tile(blockIdx.x, 0)) return;
  constexpr bool kGathers = Source::kTiling.gathers;
  if (threadIdx.x == 0)
    shared.tile = Source::place(p, p.schedule.template tile<kGathers>(blockIdx.x, 0));
  __syncthreads();
  const auto& tile = shared.tile;
  const auto await = [&](std::uint8_t* landing) {
    await_own_copies();
    if constexpr (kGathers) Format::widen(p, landing);
    __syncthreads();
  };
  Walk walk(p.walk, tile);
  const Modifier modifier(p.modifier, tile);
  Format parts[] = {Format(p, part_of(tile, Part))...};
  if (walk.steps() > 0) {
    (Source::load_queries(p, part_of(tile, Part), shared.queries[Part]), ...);
    load_step(p, tile, walk, 0, shared);
  }
#pragma unroll 1
  for (int index = 0; index < walk.steps(); ++index) {
    auto& notes = shared.notes[index & 1];
    typename Format::Scores scores[kParts];
    typename Format::Weights weights[kParts];

    await(shared.keys[0]);
#pragma unroll
    for (int i = 0; i < Walk::kBlocks; ++i)
      Source::load_values(p, tile, notes, i, shared.values[i]);
    Format::multiply(scores, shared.queries, shared.keys);
    if constexpr (Source::kTiling.head_dim > kMaxSlice) {
      // The widest heads do not fit, so their two halves take turns in shared memory.
      __syncthreads();
      Source::load_queries(p, tile, shared.queries[0], kMaxSlice);
      Source::load_keys(p, tile, notes.step, 0, shared.keys[0], notes, kMaxSlice);
      await(shared.keys[0]);
      Format::template multiply<true>(scores, shared.queries, shared.keys);
      __syncthreads();
      Source::load_queries(p, tile, shared.queries[0]);
    }

    const auto flags = static_cast<unsigned>(uniform(static_cast<int>(notes.step.flags)));
    PerRow factors[kParts][Walk::kBlocks];
    // Most steps need no mask, and fit under the reference as it is.
    bool fit = false;
    if constexpr (Format::kShortCut && !Modifier::kSkips) {
      const bool own = (parts[Part].fits(scores[Part], factors[Part], notes) & ...);
      fit = !any_lane(!own || (flags & kMaskFlags) != 0 || modifier.changes(flags));
    }

    await(shared.values[0]);
    if (index + 1 < walk.steps()) load_step(p, tile, walk, index + 1, shared);
    const auto admit = [&]<int I>() {
      const PerRow peak = parts[I].mask(scores[I], factors[I], flags, notes, modifier, I * kBlock);
      if (modifier.skips(peak, notes.step)) return false;
      if constexpr (Format::kShortCut) {
        parts[I].make_room(peak);
      } else {
        parts[I].weigh(weights[I], scores[I], factors[I], peak, notes, shared.values);
      }
      return true;
    };
    if (!fit && !(admit.template operator()<Part>() && ...)) continue;
    if constexpr (Format::kShortCut) {
      (parts[Part].weigh(weights[Part], scores[Part], factors[Part], fit), ...);
    }
    Format::add_values(parts, weights, shared.values);
  }
  const int heads = kGathers ? p.schedule.division.tile_heads : 1;
  const Tile own = as_seen_by(tile, heads, static_cast<int>(threadIdx.x) / kWarp);
  (parts[Part].finish(part_of(own, Part), walk.valid()), ...);
}

template <NumberFormat Format, KeyWalk Walk, class Modifier>
__global__ void __launch_bounds__(kThreads, Format::Source::kTiling.routed ? 3 : 2)
    attend_kernel(const __grid_constant__ typename Format::Source::P p) {
  using Source = Format::Source;
  static_assert(sizeof(SharedMemory<Source>) <= 97 * 1024, "must fit every GPU, beside a vote");
  extern __shared__ __align__(128) std::uint8_t memory[];
  if constexpr (Format::kRuns) {
    attend_tile<Format, Walk, Modifier>(p, *reinterpret_cast<SharedMemory<Source>*>(memory),
                                        std::make_integer_sequence<int, Source::kTiling.parts>{});
  } else {
    __trap();  // Planning refuses such a call.
  }
}

}  // namespace fovea::cuda::sm80

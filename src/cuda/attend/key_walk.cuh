// Which key blocks a tile of queries visits. Only the loading warp runs a walk: it leaves each Step
// beside the keys in shared memory, so the softmax and the products are the same under every walk.
#pragma once

#include <concepts>

#include "cuda/device.cuh"
#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// The queries that a thread block works on together, and the slice of V's channels it computes.
struct Tile {
  int batch, head, kv_head;
  int first_row, rows;
  int slice;
};

// A step's flags are those of its blocks, and these.
/// Some row's keys end in this step.
constexpr unsigned kCut = 4;
/// A step with none of these is plain: every row of the tile sees every key, unchanged.
constexpr unsigned kMaskFlags = kDrops | kBiased | kCut;
/// A window is a run of steps whose values are summed in one accumulator.
constexpr unsigned kOpensWindow = 8;
constexpr unsigned kClosesWindow = 16;
constexpr unsigned kFirstWindow = 32;
constexpr unsigned kLastStep = 64;

/// Where a step lies in its walk and its window, which is a power of two long.
FOVEA_INLINE unsigned position_flags(int index, int steps, int window) {
  return ((index & (window - 1)) == 0 ? kOpensWindow : 0) |
         (((index + 1) & (window - 1)) == 0 ? kClosesWindow : 0) |
         (index < window ? kFirstWindow : 0) | (index + 1 == steps ? kLastStep | kClosesWindow : 0);
}

template <int Blocks>
struct Step {
  unsigned flags;
  /// A block may lie past the last one; `end` then hides it.
  int blocks[Blocks];
  /// Row r of the tile sees the keys below min(end, diagonal + r).
  int end, diagonal;
};

/// What the loader leaves beside a step's keys.
template <int Blocks>
struct alignas(16) Notes {
  /// 8-bit only: each key's scale.
  float scales[Blocks * kBlock];
  /// Each key's bias, if the step has kDrops or kBiased.
  float bias[Blocks * kBlock];
  Step<Blocks> step;
};

template <class W>
concept KeyWalk = requires(const W walk, int index) {
  { walk.steps() } -> std::same_as<int>;
  { walk.step(index) } -> std::same_as<Step<W::kBlocks>>;
  { walk.valid() } -> std::same_as<bool>;  // False makes the tile's rows NaN.
};

struct RangeParams {
  Keys keys;
  int queries;
  bool causal;
};

/// A run of consecutive blocks: dense or causal attention, within the batch entry's span of keys.
template <int Blocks>
class RangeWalk {
 public:
  using Params = RangeParams;
  static constexpr int kBlocks = Blocks;

  FOVEA_INLINE RangeWalk(const Params& p, const Tile& tile) : keys_(p.keys), batch_(tile.batch) {
    const KeySpan span = p.keys.span(tile.batch);
    valid_ = span.length != KeySpan::kInvalid;
    first_block_ = span.begin / kBlock;
    end_ = span.end;
    diagonal_ = p.causal ? tile.first_row - p.queries + span.length + 1 : span.end;
    const int last = min(end_, diagonal_ + tile.rows - 1);
    steps_ = last > span.begin ? ceil_div(last - first_block_ * kBlock, Blocks * kBlock) : 0;
  }

  [[nodiscard]] FOVEA_INLINE bool valid() const { return valid_; }
  [[nodiscard]] FOVEA_INLINE int steps() const { return steps_; }

  [[nodiscard]] FOVEA_INLINE Step<Blocks> step(int index) const {
    const int first = first_block_ + index * Blocks;
    const bool cut = (first + Blocks) * kBlock > min(end_, diagonal_);
    Step<Blocks> step{.flags = cut ? kCut : 0U, .end = end_, .diagonal = diagonal_};
#pragma unroll
    for (int i = 0; i < Blocks; ++i) {
      step.blocks[i] = first + i;
      if (keys_.flags != nullptr && first + i < keys_.blocks) {
        step.flags |= keys_.flags[std::int64_t{batch_} * keys_.blocks + first + i];
      }
    }
    return step;
  }

 private:
  const Keys& keys_;
  int batch_;
  int first_block_, steps_, end_, diagonal_;
  bool valid_;
};

}  // namespace fovea::cuda

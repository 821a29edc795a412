// Which key blocks a tile of queries visits. Only the loading warp runs a walk: it leaves each Step
// beside the keys in shared memory, so the softmax and the products are the same under every walk.
#pragma once

#include <concepts>

#include "cuda/device.cuh"
#include "cuda/routed.hpp"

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
/// The step's blocks are those of the proxies.
constexpr unsigned kProxies = 128;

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
  /// Each key's bias, if the step has kDrops or kBiased.
  float bias[Blocks * kBlock];
  Step<Blocks> step;
};

/// Steps are asked for in order, each once.
template <class W>
concept KeyWalk = requires(W walk, int index) {
  { walk.steps() } -> std::same_as<int>;
  { walk.step(index) } -> std::same_as<Step<W::kBlocks>>;
  { walk.valid() } -> std::same_as<bool>;  // False makes the tile's rows NaN.
};

struct WalkParams {
  Keys keys;
  int queries, heads;
  bool causal;
  /// Only a walk along routes has these.
  Routes routes;
  Keys proxies;
  int proxy_span;

  /// `Step::diagonal` for a tile that starts at this row.
  [[nodiscard]] FOVEA_INLINE int diagonal(const KeySpan& span, int first_row) const {
    return causal ? first_row - queries + span.length + 1 : span.end;
  }
};

/// The mask flags of a block, in a tile whose every row sees the keys below `seen_by_all`.
FOVEA_INLINE unsigned block_flags(const Keys& keys, int batch, int block, int seen_by_all) {
  const unsigned cut = (block + 1) * kBlock > seen_by_all ? kCut : 0;
  if (keys.flags == nullptr || block >= keys.blocks) return cut;
  return cut | keys.flags[std::int64_t{batch} * keys.blocks + block];
}

/// A run of consecutive blocks: dense or causal attention, within the batch entry's span of keys.
template <int Blocks>
class RangeWalk {
 public:
  static constexpr int kBlocks = Blocks;

  FOVEA_INLINE RangeWalk(const WalkParams& p, const Tile& tile)
      : keys_(p.keys), batch_(tile.batch) {
    const KeySpan span = p.keys.span(tile.batch);
    valid_ = span.length != KeySpan::kInvalid;
    first_block_ = span.begin / (Blocks * kBlock) * Blocks;
    end_ = span.end;
    diagonal_ = p.diagonal(span, tile.first_row);
    const int last = min(end_, diagonal_ + tile.rows - 1);
    steps_ = last > span.begin ? ceil_div(last - first_block_ * kBlock, Blocks * kBlock) : 0;
  }

  [[nodiscard]] FOVEA_INLINE bool valid() const { return valid_; }
  [[nodiscard]] FOVEA_INLINE int steps() const { return steps_; }

  [[nodiscard]] FOVEA_INLINE Step<Blocks> step(int index) const {
    Step<Blocks> step{.flags = 0, .end = end_, .diagonal = diagonal_};
#pragma unroll
    for (int i = 0; i < Blocks; ++i) {
      step.blocks[i] = first_block_ + index * Blocks + i;
      step.flags |= block_flags(keys_, batch_, step.blocks[i], min(end_, diagonal_));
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

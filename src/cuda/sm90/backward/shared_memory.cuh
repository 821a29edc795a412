// The shapes of the backward kernels, and what their warps hand to each other.
#pragma once

#include "cuda/backward/store.cuh"
#include "cuda/sm90/ring.cuh"

namespace fovea::cuda::sm90::backward {

using namespace cuda::backward;

struct Tiling {
  int head_dim;
  Yield yield;
  /// Two blocks of a range meet the same tokens, and share their stream. Along routes they do not:
  /// a thread block has one, and a multiprocessor runs two thread blocks.
  bool routed;

  [[nodiscard]] constexpr Side side() const { return resident_side(yield); }
  [[nodiscard]] constexpr bool both() const { return yield == Yield::kBoth; }
  [[nodiscard]] constexpr int groups() const { return routed ? 1 : kTileBlocks; }
  [[nodiscard]] constexpr int threads() const { return (groups() + 1) * kGroupThreads; }
  [[nodiscard]] constexpr int block_bytes() const { return kBlockStrips * strip_bytes(head_dim); }
  [[nodiscard]] constexpr int stages() const {
    if (head_dim == 64) return 4;
    return routed ? 2 : 3;
  }
};

/// What the loader leaves beside a step's tokens.
struct alignas(8) Note {
  /// Every row sees every column; or some do not; or the walk is over, and there are no tokens.
  enum Kind : int { kWhole, kCut, kEnd };

  int kind;
  /// See `Walk::lead`.
  unsigned lead;
};

/// An array that takes no room unless it is `Wanted`.
template <bool Wanted, class T, int N>
struct Optional {};
template <class T, int N>
struct alignas(1024) Optional<true, T, N> {
  T at[N];
};

template <Tiling Tiles>
struct SharedMemory {
  static constexpr int kStages = Tiles.stages(), kWarps = Tiles.groups() * kGroupWarps;
  using Block = std::uint8_t[Tiles.block_bytes()];

  Block stream[kStages];
  /// Registers have room for a tile of queries, but the assembler of CUDA 13.0 can overwrite an
  /// operand of wgmma that stays there from step to step.
  Block tile[Tiles.groups()];
  /// The gradients of two steps' scores: a swizzled row of 64 queries for each key.
  [[no_unique_address]] Optional<Tiles.both(), std::uint8_t[kTileTokens * kRowBytes], 2> d_scores;
  /// Each warp's share of a step's dQ, on its way to memory.
  [[no_unique_address]] Optional<Tiles.both(), float4[Tiles.head_dim / 16 * kWarp], kWarps>
      d_queries;
  Terms terms[kStages][kBlockStrips];
  Note notes[kStages];
  Slot slots[kStages];
  Barrier tile_full, d_scores_full;

  FOVEA_INLINE void init() {
    for (Slot& slot : slots) slot.init(kWarps);
    tile_full.init(1);
    d_scores_full.init(Tiles.groups());
    fence_async();
  }
};

}  // namespace fovea::cuda::sm90::backward

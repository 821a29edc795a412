// What the Hopper attention kernel is launched with.
#pragma once

#include <cuda.h>

#include "cuda/attend/key_walk.cuh"
#include "cuda/attend/modifiers.cuh"
#include "cuda/finish/store.cuh"
#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {

/// Deals the tiles out to a grid of persistent thread blocks.
struct Schedule {
  int queries, heads, heads_per_kv;
  int tile_rows, row_tiles, slices;
  int tiles;

  /// This thread block's tile in a round. Odd rounds are dealt backwards, which evens out the
  /// lengths of causal tiles.
  [[nodiscard]] static FOVEA_INLINE int tile_number(int round) {
    const unsigned seat = round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    return static_cast<int>(round * gridDim.x + seat);
  }

  [[nodiscard]] FOVEA_INLINE bool has_tile(int round) const { return tile_number(round) < tiles; }

  /// A head's tiles are neighbours, so that they share its keys in L2; the last rows come first.
  [[nodiscard]] FOVEA_INLINE Tile tile(int round) const {
    const unsigned number = tile_number(round);
    const int first_row = (row_tiles - 1 - static_cast<int>(number % row_tiles)) * tile_rows;
    const unsigned sliced_head = number / row_tiles;
    const unsigned flat_head = sliced_head / slices;
    const unsigned head = flat_head % heads;
    return {.batch = static_cast<int>(flat_head / heads),
            .head = static_cast<int>(head),
            .kv_head = static_cast<int>(head / heads_per_kv),
            .first_row = first_row,
            .rows = min(tile_rows, queries - first_row),
            .slice = static_cast<int>(sliced_head % slices)};
  }
};

struct ExactOperands {
  /// Boxes of 64 channels by 64 tokens, at (channel, token, head, batch).
  CUtensorMap q, k, v, k_proxies, v_proxies;
  /// The softmax scale in log2 units.
  float scale;
};

struct QuantizedOperands {
  QuantizedRows q;
  const float* shifts;
  QuantizedKv kv, proxies;
  int kv_heads;
  /// Steps after which the FP8 product's accumulator is emptied into fp32 totals: a power of two.
  int window;
  /// A thread's 16 keys of a block share a scale, which ByteWeights need.
  bool shared_scales;
};

template <Tiling Tiles>
FOVEA_INLINE bool of_proxies(const Step<Tiles.blocks>& step) {
  return Tiles.routed() && (step.flags & kProxies) != 0;
}

template <class Operands>
struct Params {
  Operands operands;
  Schedule schedule;
  WalkParams walk;
  ModifierParams modifier;
  StoreParams store;
};

}  // namespace fovea::cuda::sm90

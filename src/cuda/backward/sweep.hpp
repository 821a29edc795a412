// One run of the backward loop: a tile of one side stays in place, and the other side streams past.
#pragma once

#include "cuda/backward/sheet.hpp"

namespace fovea::cuda::backward {

/// What a sweep computes. `kBoth` keeps the keys in place, and adds to dQ in no fixed order.
enum class Yield : std::uint8_t { kQueries, kKeys, kBoth };

FOVEA_HOST_DEVICE constexpr Side resident_side(Yield yield) {
  return yield == Yield::kQueries ? kQueries : kKeys;
}

/// dQ alone, or dK and dV.
FOVEA_HOST_DEVICE constexpr int gradients_of(Side side) { return side == kKeys ? 2 : 1; }

/// Where a side's gradient goes.
struct Gradient {
  detail::View to;
  /// If present, the gradient of each tile's mean, times the slots of a tile.
  detail::View of_means;
  /// Two neighbouring channels make one aligned word of `to`.
  bool paired = false;
};

/// How the tokens lie in their slots, if the order pads. Both sides have the same.
struct Slots {
  /// [slot]: its token, or a negative number.
  int* tokens = nullptr;
  /// [block]: how many slots, from its first, hold a token.
  std::uint8_t* lengths = nullptr;
  /// Blocks that share a mean.
  int tile_blocks = 1;

  [[nodiscard]] FOVEA_INLINE int tokens_of_tile(int tile) const {
    int count = 0;
    for (int i = 0; i < tile_blocks; ++i) count += lengths[tile * tile_blocks + i];
    return count;
  }
};

/// For each block of the resident side, the blocks that it meets.
struct Meetings {
  /// Null meets all.
  const std::uint32_t* bits = nullptr;
  std::int64_t batch_stride = 0;
  int rows = 0, words = 0;
  /// [head][block]: if not null, each head's blocks with the busiest first.
  const int* ranking = nullptr;

  [[nodiscard]] FOVEA_INLINE std::int64_t offset(int batch, int query_head, int row) const {
    return batch * batch_stride + std::int64_t{query_head * rows + row} * words;
  }
};

/// Thread blocks take one tile each, but the last tiles, which would leave most multiprocessors
/// idle, are split into `parts` that each take a share of the stream.
struct Shares {
  int whole_tiles = 0, split_tiles = 0, parts = 1;
  /// [split tile][part][block][gradient]: the parts' sums.
  float* sums = nullptr;

  [[nodiscard]] int thread_blocks() const { return whole_tiles + split_tiles * parts; }
};

struct Sweep {
  /// In place of a limit on positions.
  static constexpr int kUnlimited = 1 << 30;

  Yield yield;
  /// Blocks to a tile.
  int tile_blocks;
  Sheet resident, streamed;
  Entries entries;
  /// Query heads to a key head, and the true head size.
  int group, head_dim;
  /// How far a streamed token may lie before and after the position of a resident one.
  int before, after;
  /// In natural units.
  float scale;
  /// [batch][key head], in fp16 alone.
  const Magnitudes* magnitudes;
  Slots slots;
  Meetings meetings;
  Shares shares;
  std::array<Gradient, 2> gradients;
  /// [block of the streamed sheet]: the sums of dQ, with `Yield::kBoth`.
  float* query_sums;
};

/// A thread block's tile.
struct Resident {
  int batch, head;
  /// In the sheet's head, and in the batch entry.
  int block, first_token;

  FOVEA_INLINE Resident(const Sweep& sweep, Side side, int tile) {
    const int tiles = sweep.resident.blocks / sweep.tile_blocks;
    head = tile / tiles;
    // Under a causal mask the last queries and the first keys have most to do, and so go first.
    block = (side == kQueries ? tiles - 1 - tile % tiles : tile % tiles) * sweep.tile_blocks;
    if (sweep.meetings.ranking != nullptr) block = sweep.meetings.ranking[tile];
    batch = sweep.entries.owner(side, block);
    first_token = (block - sweep.entries.at[batch].runs[side].first_block) * kBlock;
  }

  /// If not, it lies between two entries or in the padding of the order.
  [[nodiscard]] FOVEA_INLINE bool has_tokens(const Sweep& sweep, Side side) const {
    return first_token < sweep.entries.at[batch].runs[side].tokens &&
           (sweep.slots.lengths == nullptr || sweep.slots.lengths[first_token / kBlock] > 0);
  }
};

}  // namespace fovea::cuda::backward

// Which blocks stream past a tile. Only a loading thread runs the walk, so the backward loop is the
// same for every mask and route.
#pragma once

#include "cuda/backward/sweep.hpp"

namespace fovea::cuda::backward {

/// A thread block's tile, and its part of that tile's stream.
struct Share {
  int tile, part = 0, parts = 1;

  FOVEA_INLINE explicit Share(const Shares& shares) : tile(static_cast<int>(blockIdx.x)) {
    if (tile < shares.whole_tiles) return;
    parts = shares.parts;
    part = (tile - shares.whole_tiles) % parts;
    tile = shares.whole_tiles + (tile - shares.whole_tiles) / parts;
  }
};

/// The streamed blocks that a tile meets: those within its reach, and along routes, on them.
class Walk {
 public:
  FOVEA_INLINE Walk(const Sweep& sweep, Side side, const Resident& tile)
      : sweep_(sweep),
        heads_(side == kKeys ? sweep.group : 1),
        first_head_(side == kKeys ? tile.head * sweep.group : tile.head / sweep.group) {
    const Entry& entry = sweep.entries.at[tile.batch];
    const Run& own = entry.runs[side];
    const Run& other = entry.runs[opposite(side)];
    const int shift = other.length - own.length;
    const int low = max(tile.first_token, own.begin);
    const int high = min(tile.first_token + sweep.tile_blocks * kBlock, own.end) - 1;
    if (low <= high) {
      const int first = max(other.begin, low + shift - sweep.before);
      const int last = min(other.end - 1, high + shift + sweep.after);
      begin_ = first / kBlock;
      end_ = first <= last ? last / kBlock + 1 : begin_;
    }
    origin_ = sweep.streamed.index(first_head_, other.first_block);
    lead_ = static_cast<unsigned>(sweep.before) - shift - tile.first_token;
    const int query_head = side == kKeys ? first_head_ : tile.head;
    route_ = sweep.meetings.offset(tile.batch, query_head, tile.first_token / kBlock);
  }

  /// In a block that `visit` gets, row r of the tile sees column c if `lead + c - r`, unsigned, is
  /// at most `before + after`.
  [[nodiscard]] FOVEA_INLINE unsigned lead(int block) const { return lead_ + block * kBlock; }

  /// Calls `visit(block, index)` for a part of the range: the block in its entry and in the sheet.
  FOVEA_INLINE void along_range(const Share& share, auto visit) const {
    const int blocks = end_ - begin_;
    const int each = ceil_div(blocks * heads_, share.parts);
    const int first = share.part * each;
    int steps = min(each, blocks * heads_ - first);
    if (steps <= 0) return;
    int block = begin_ + first % blocks;
    int origin = origin_ + first / blocks * sweep_.streamed.blocks;
#pragma unroll 1
    for (; steps > 0; --steps) {
      visit(block, origin + block);
      if (++block < end_) continue;
      block = begin_;
      origin += sweep_.streamed.blocks;
    }
  }

  FOVEA_INLINE void along_routes(auto visit) const {
    const Meetings& meetings = sweep_.meetings;
#pragma unroll 1
    for (int head = 0; head < heads_; ++head) {
      const std::uint32_t* row = meetings.bits + route_ + meetings.offset(0, head, 0);
#pragma unroll 1
      for (int first = begin_ / kWarp * kWarp; first < end_; first += kWarp) {
#pragma unroll 1
        for (std::uint32_t bits = row[first / kWarp]; bits != 0; bits &= bits - 1) {
          const int block = first + lowest_bit(bits);
          if (block >= begin_ && block < end_) {
            visit(block, origin_ + head * sweep_.streamed.blocks + block);
          }
        }
      }
    }
  }

 private:
  const Sweep& sweep_;
  int heads_, first_head_;
  int begin_ = 0, end_ = 0;
  int origin_;
  std::int64_t route_;
  unsigned lead_;
};

}  // namespace fovea::cuda::backward

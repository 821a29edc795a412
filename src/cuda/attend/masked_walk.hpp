// The key walk under a dense mask: the steps of a range in which the mask keeps any of the tile's
// scores. Without such a mask it is the whole range.
#pragma once

#include "cuda/attend/key_walk.hpp"

namespace fovea::cuda {

template <int Blocks>
class MaskedWalk {
  static_assert(Blocks == 1 || Blocks == 2);

 public:
  static constexpr int kBlocks = Blocks;

  FOVEA_INLINE MaskedWalk(const WalkParams& p, const Tile& tile)
      : range_(p, tile), steps_(range_.steps()), word_(range_.first_block() / kBits - 1) {
    const MaskBlocks& mask = p.mask;
    if (mask.words == nullptr || steps_ == 0) return;
    // A tile has at most two blocks of queries.
    const int first = tile.first_row / kBlock;
    row_ = mask.words + tile.batch * mask.batch_stride + tile.head * mask.head_stride +
           first * mask.query_stride;
    next_row_ =
        (tile.first_row + tile.rows - 1) / kBlock > first ? static_cast<int>(mask.query_stride) : 0;
    steps_ = 0;
#pragma unroll 1
    for (int word = word_ + 1; word * kBits < end_block(); ++word) {
      steps_ += count_bits(steps_in(word).seen);
    }
  }

  [[nodiscard]] FOVEA_INLINE bool valid() const { return range_.valid(); }
  [[nodiscard]] FOVEA_INLINE int steps() const { return steps_; }

  [[nodiscard]] FOVEA_INLINE Step<Blocks> step(int index) {
    unsigned flags = 0;
    if (row_ != nullptr) {
      while (unvisited_.seen == 0) unvisited_ = steps_in(++word_);
      const int bit = lowest_bit(unvisited_.seen);
      unvisited_.seen &= unvisited_.seen - 1;
      index = (word_ * kBits + bit - range_.first_block()) / Blocks;
      flags = (unvisited_.marked >> bit & 1) != 0 ? kMarked : 0;
    }
    Step<Blocks> step = range_.step(index);
    step.flags |= flags;
    return step;
  }

 private:
  static constexpr int kBits = 32;

  [[nodiscard]] FOVEA_INLINE int end_block() const {
    return range_.first_block() + range_.steps() * Blocks;
  }

  /// Each of the range's steps has the bit of its first block.
  [[nodiscard]] FOVEA_INLINE MaskBlocks::Word steps_in(int word) const {
    const auto below = [&](int block) {
      const int bits = max(block - word * kBits, 0);
      return bits >= kBits ? ~0U : (1U << bits) - 1;
    };
    const auto by_step = [](unsigned bits) {
      return Blocks == 1 ? bits : (bits | bits >> 1) & 0x55555555;
    };
    const MaskBlocks::Word upper = row_[word];
    const MaskBlocks::Word lower = row_[next_row_ + word];
    return {by_step(upper.seen | lower.seen) & below(end_block()) & ~below(range_.first_block()),
            by_step(upper.marked | lower.marked)};
  }

  RangeWalk<Blocks> range_;
  int steps_, word_;
  const MaskBlocks::Word* row_ = nullptr;
  int next_row_ = 0;
  MaskBlocks::Word unvisited_{};
};

}  // namespace fovea::cuda

// What lengths, the key mask, causality, a window and a dense mask do to a step's scores.
#pragma once

#include "cpu/attend/query_tile.hpp"

namespace fovea::cpu {

class BlockMask {
 public:
  /// Looks at the masks of one block. `key_biases` must last until `apply`.
  void read(const TileJob& job, std::int64_t block, const Biases& key_biases) {
    key_biases_ = &key_biases;
    first_key_ = block * kBlock;
    const auto within_block = [this](std::int64_t key) {
      return static_cast<int>(std::clamp<std::int64_t>(key - first_key_, -kTileQueries, kBlock));
    };
    horizon_ = within_block(job.horizon());
    diagonal_ = within_block(job.diagonal());

    int count = live_keys(*key_biases_, std::clamp(diagonal_ + job.count, 0, kBlock));
    if (horizon_ >= count) count = 0;
    has_dense_biases_ = false;
    if (job.problem.dense_mask && count > 0) count = read_dense(job, count);
    keys_ = detail::round_up(count, kPanel);
    has_key_biases_ = any_bias(*key_biases_, keys_);
  }

  /// Leading keys that hold all that count, as whole panels. Zero means: skip the block.
  [[nodiscard]] int keys() const { return keys_; }

  /// Whether every query sees the whole block, but for dropped keys, with its scores unchanged.
  [[nodiscard]] bool is_plain(const TileJob& job) const {
    const auto keeps_or_drops = [](float bias) { return bias == 0 || bias == -kInfinity; };
    const std::int64_t end = job.slots.is_native() ? job.length() : job.storage.key_blocks * kBlock;
    return keys_ > 0 && !has_dense_biases_ && first_key_ + kBlock <= end &&
           diagonal_ >= kBlock - 1 && horizon_ + job.count <= 1 &&
           std::ranges::all_of(*key_biases_, keeps_or_drops);
  }

  void apply(const TileJob& job, ScoreRow* rows) const {
    const int lanes = job.lanes();
    if (has_dense_biases_) {
      for (int key = 0; key < keys_; ++key) {
        float* scores = rows[key];
        for (int i = 0; i < lanes; ++i) scores[i] = biased(scores[i], by_key_[key][i]);
      }
    }
    if (has_key_biases_) {
      for (int key = 0; key < keys_; ++key) {
        const float bias = (*key_biases_)[key];
        float* scores = rows[key];
        if (bias == -kInfinity) {
          std::fill_n(scores, lanes, bias);
        } else if (bias != 0) {
          for (int i = 0; i < lanes; ++i) scores[i] += bias;
        }
      }
    }
    for (int key = std::max(diagonal_ + 1, 0); key < keys_; ++key) {
      std::fill_n(rows[key], std::min(key - diagonal_, lanes), -kInfinity);
    }
    for (int key = 0; key < std::min(horizon_ + lanes - 1, keys_); ++key) {
      std::fill(rows[key] + std::max(key - horizon_ + 1, 0), rows[key] + lanes, -kInfinity);
    }
  }

 private:
  /// One past the last of the first `count` keys that is not dropped.
  static int live_keys(const Biases& biases, int count) {
    while (count > 0 && biases[count - 1] == -kInfinity) --count;
    return count;
  }

  static bool any_bias(const Biases& biases, int count) {
    std::int32_t bits = 0;
    for (int i = 0; i < count; ++i) bits |= bits_of(biases[i]);
    return (bits & kMagnitudeBits) != 0;
  }

  /// A dropped key stays dropped even if its score is NaN.
  static float biased(float score, float bias) {
    return float_of(select(bias == -kInfinity, bits_of(bias), bits_of(score + bias)));
  }

  int read_dense(const TileJob& job, int count) {
    int live = 0;
    for (int i = 0; i < job.count; ++i) {
      load_biases(job.args.dense_mask, job.query(i), first_key_, count, by_query_[i]);
      live = std::max(live, live_keys(by_query_[i], count));
      has_dense_biases_ = has_dense_biases_ || any_bias(by_query_[i], count);
    }
    if (has_dense_biases_ && live > 0) {
      std::fill(by_query_.begin() + job.count, by_query_.begin() + job.lanes(), Biases{});
      transpose(by_query_[0].data(), kBlock, job.lanes(), kBlock, by_key_[0].data(), kTileQueries);
    }
    return live;
  }

  /// The dense mask as [query][key], and as [key][query].
  std::array<Biases, kTileQueries> by_query_;
  std::array<std::array<float, kTileQueries>, kBlock> by_key_;
  const Biases* key_biases_;
  std::int64_t first_key_;
  int keys_;
  /// The first and the last key that the tile's first query sees, counted from this block.
  int horizon_, diagonal_;
  bool has_key_biases_, has_dense_biases_;
};

}  // namespace fovea::cpu

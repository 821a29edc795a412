// Picks the best blocks of a row of scores, as one warp.
#pragma once

#include "cuda/device.cuh"
#include "cuda/routed.hpp"

namespace fovea::cuda {

/// A lane has four neighbours of every 128 scores. `Read` gives them, with -inf for padding and
/// never NaN. The first are kept in registers, since picking passes over them about ten times.
template <class Read>
class ScoreRow {
 public:
  FOVEA_INLINE ScoreRow(int blocks, Read read) : blocks_(blocks), read_(read) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i * kRun < blocks) held_[i] = read(i * kRun + 4 * lane());
    }
  }

  /// Calls `use(first block of the run, the lane's four scores)` with the whole warp.
  FOVEA_INLINE void each_run(auto use) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i * kRun < blocks_) use(i * kRun, held_[i]);
    }
    for (int run = kHeld * kRun; run < blocks_; run += kRun) use(run, read_(run + 4 * lane()));
  }

  FOVEA_INLINE void each(auto use) const {
    each_run([&](int /*run*/, float4 four) {
      for (const float score : {four.x, four.y, four.z, four.w}) use(score);
    });
  }

 private:
  static constexpr int kRun = 4 * kWarp, kHeld = 12;

  int blocks_;
  Read read_;
  float4 held_[kHeld] = {};
};

/// The floats in ascending order, as integers, and back again.
FOVEA_INLINE int rank_of(float x) {
  return __float_as_int(x) ^ (__float_as_int(x) >> 31 & 0x7fffffff);
}
FOVEA_INLINE float float_of(int rank) { return __int_as_float(rank ^ (rank >> 31 & 0x7fffffff)); }

/// The scores above `score` are chosen, and the first `ties` that equal it; or all, if negative.
struct Cutoff {
  float score;
  int ties;
};

FOVEA_INLINE Cutoff find_cutoff(const auto& scores, int blocks, int wanted) {
  float least = INFINITY;
  float most = -INFINITY;
  scores.each([&](float score) {
    if (fabsf(score) < INFINITY) least = fminf(least, score), most = fmaxf(most, score);
  });
  least = float_of(__reduce_min_sync(kAllLanes, rank_of(least)));
  most = float_of(__reduce_max_sync(kAllLanes, rank_of(most)));

  // At least `wanted` scores reach `low`, and `above` of them, too few, reach `high`. The first
  // trials follow the counts, between the finite scores' ends. Later ones halve the floats between.
  constexpr int kGuesses = 12;
  int low = rank_of(-INFINITY), high = rank_of(INFINITY) + 1;
  int reached = padded_score_row(blocks), above = 0;
  for (int round = 0; reached != wanted && low + 1 < high; ++round) {
    const float share =
        __fdividef(static_cast<float>(reached - wanted), static_cast<float>(reached - above));
    const int guess = rank_of(least + (most - least) * fmaf(share, 0.5F, 0.25F));
    const bool guesses = round < kGuesses && guess > low && guess < high;
    const int trial = guesses ? guess : (low >> 1) + (high >> 1) + (low & high & 1);
    float found = 0;
    scores.each([&](float score) { found += score >= float_of(trial) ? 1 : 0; });
    const int count = warp_sum(static_cast<int>(found));
    if (count >= wanted) {
      low = trial, reached = count, least = float_of(trial);
    } else {
      high = trial, above = count, most = float_of(trial);
    }
  }
  return {float_of(low), reached == wanted ? -1 : wanted - above};
}

/// Finds the `wanted` best blocks, at least one, and of equals the first. For each word of a row,
/// one lane, which is the same in every call, calls `write(word, bits)`.
FOVEA_INLINE void find_top(const Routes& routes, int wanted, auto read, auto write) {
  const ScoreRow scores(routes.key_blocks, read);
  Cutoff cutoff = find_cutoff(scores, routes.key_blocks, wanted);
  scores.each_run([&](int run, float4 four) {
    const auto bits = [&](auto holds) {
      return (holds(four.x) ? 1U : 0U) | (holds(four.y) ? 2U : 0U) | (holds(four.z) ? 4U : 0U) |
             (holds(four.w) ? 8U : 0U);
    };
    unsigned chosen = bits([&](float score) { return score >= cutoff.score; });
    if (cutoff.ties >= 0) {
      unsigned equal = bits([&](float score) { return score == cutoff.score; });
      int left = cutoff.ties - sum_before(__popc(equal));
      cutoff.ties = max(cutoff.ties - warp_sum(static_cast<int>(__popc(equal))), 0);
      for (; left > 0 && equal != 0; --left) equal &= equal - 1;
      chosen &= ~equal;
    }
    chosen <<= lane() % 8 * 4;
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) chosen |= __shfl_xor_sync(kAllLanes, chosen, bit);
    const int word = run / 32 + lane() / 8;
    if (lane() % 8 == 0 && word < routes.words()) write(word, chosen);
  });
}

/// Makes those blocks a row's route.
FOVEA_INLINE void pick_top(const Routes& routes, int row, int wanted, auto read) {
  find_top(routes, wanted, read,
           [&](int word, unsigned bits) { routes.row_bits(row)[word] = bits; });
  if (lane() == 0) routes.counts[row] = wanted;
}

}  // namespace fovea::cuda

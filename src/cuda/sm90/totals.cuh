// Hopper's FP8 products accumulate in about 14 bits and truncate, so a long sum drifts towards
// zero. The loop therefore sums a stretch of steps at a time, and adds the stretches here in fp32.
#pragma once

#include "cuda/attend/softmax.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace fovea::cuda::sm90 {

/// A warpgroup's sums over its finished stretches, in shared memory. Each warp has its own part.
template <int Values>
class Totals {
 public:
  /// After the output come four values that four neighbouring lanes have in common: for each row,
  /// the weight that went through the accumulator, and the probe's sum of it.
  using Sum = RunningSum<Values, Values + 4>;

  FOVEA_INLINE void clear(int steps) {
    if (thread() % kWarp == 0) stretch_share_[thread() / kWarp] = detail::stretch_share(steps);
    set_rows({{detail::kNoScore, detail::kNoScore, 0, 0}, {}});
  }

  /// log2 of the weight that went through the accumulator, which leaves out steps with a sink.
  [[nodiscard]] FOVEA_INLINE PerRow lse() const {
    const Rows rows = rows_[thread() / 4];
    return {rows.totals.x + __log2f(rows.probed.x), rows.totals.y + __log2f(rows.probed.z)};
  }

  /// A stretch's share of that weight, relative to `reference`.
  [[nodiscard]] FOVEA_INLINE PerRow fair_weight(const PerRow& reference) const {
    const Rows rows = rows_[thread() / 4];
    const float share = stretch_share_[thread() / kWarp];
    return {share * rows.probed.x * fast_exp2(rows.totals.x - reference[0]),
            share * rows.probed.z * fast_exp2(rows.totals.y - reference[1])};
  }

  FOVEA_INLINE void keep(const Sum& sum) {
    set_rows({{sum.reference[0], sum.reference[1], sum.weight[0], sum.weight[1]},
              four_from(sum, Values)});
    float4* mine = out_ + thread();
#pragma unroll
    for (int i = 0; i < Values; i += 4) mine[i / 4 * kGroupThreads] = four_from(sum, i);
  }

  /// Adds a step that bypasses the accumulator, a `WidenedProduct`. The loop stays rolled, or it
  /// would spill.
  template <class Product>
  FOVEA_INLINE void add(const Product& step, const PerRow& reference) {
    const bool kept = holds_any(rows_[thread() / 4]);
    const Shares shares(rows_[thread() / 4], reference);
    float4* mine = out_ + thread();
#pragma unroll 1
    for (int group = 0; group < Values / 4; ++group, mine += kGroupThreads) {
      float product[4] = {};
      step.add_to(product, group);
      shares.add(product, kept ? *mine : float4{});
      *mine = {product[0], product[1], product[2], product[3]};
    }
    float ones[4] = {};
    step.add_to(ones, Values / 4);
    const Rows rows = rows_[thread() / 4];
    float probed[4] = {};
    shares.add(probed, rows.probed);
    const PerRow weight = shares.weight({ones[0], ones[2]}, rows);
    set_rows({{shares.reference[0], shares.reference[1], weight[0], weight[1]},
              {probed[0], probed[1], probed[2], probed[3]}});
  }

  FOVEA_INLINE void add_to(Sum& sum) const {
    const Rows rows = rows_[thread() / 4];
    if (!holds_any(rows)) return;
    const Shares shares(rows, sum.reference);
    sum.reference = shares.reference;
    sum.weight = shares.weight(sum.weight, rows);
    const float4* mine = out_ + thread();
#pragma unroll
    for (int i = 0; i <= Values; i += 4) {
      shares.add(sum.out + i, i < Values ? mine[i / 4 * kGroupThreads] : rows.probed);
    }
  }

 private:
  struct Rows {
    /// Both rows' references, then their weights.
    float4 totals;
    float4 probed;
  };

  /// What the totals and a new sum are worth under the larger of their references.
  struct Shares {
    PerRow reference, of_kept, of_new;

    FOVEA_INLINE Shares(const Rows& rows, const PerRow& new_reference) {
      const PerRow kept{rows.totals.x, rows.totals.y};
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        reference[row] = fmaxf(kept[row], new_reference[row]);
        of_kept[row] = fast_exp2(kept[row] - reference[row]);
        of_new[row] = fast_exp2(new_reference[row] - reference[row]);
      }
    }

    FOVEA_INLINE void add(float* sums, float4 four) const {
      const float kept[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i] = sums[i] * of_new[row_of(i)] + kept[i] * of_kept[row_of(i)];
    }

    [[nodiscard]] FOVEA_INLINE PerRow weight(const PerRow& weight, const Rows& rows) const {
      return {weight[0] * of_new[0] + rows.totals.z * of_kept[0],
              weight[1] * of_new[1] + rows.totals.w * of_kept[1]};
    }
  };

  /// Until then, `out_` holds another tile's sums.
  static FOVEA_INLINE bool holds_any(const Rows& rows) {
    return any_lane(rows.totals.z != 0 || rows.totals.w != 0);
  }

  static FOVEA_INLINE unsigned thread() { return thread_index() % kGroupThreads; }

  static FOVEA_INLINE float4 four_from(const Sum& sum, int i) {
    return {sum.out[i], sum.out[i + 1], sum.out[i + 2], sum.out[i + 3]};
  }

  FOVEA_INLINE void set_rows(const Rows& rows) {
    __syncwarp();
    if (thread() % 4 == 0) rows_[thread() / 4] = rows;
    __syncwarp();
  }

  float4 out_[Values / 4 * kGroupThreads];
  Rows rows_[kGroupThreads / 4];
  float stretch_share_[kGroupWarps];
};

}  // namespace fovea::cuda::sm90

// Hopper's FP8 products accumulate in about 14 bits and truncate, so a long sum drifts towards
// zero. The loop therefore sums a window of steps at a time, and adds the windows here in fp32.
#pragma once

#include "cuda/attend/softmax.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fovea::cuda::sm90 {

/// A warpgroup's sums over its finished windows, in shared memory.
template <int Values>
class Totals {
 public:
  FOVEA_INLINE void clear() { set_rows({detail::kNoScore, detail::kNoScore, 0, 0}); }

  /// In log2 units.
  [[nodiscard]] FOVEA_INLINE PerRow lse() const {
    const float4 rows = rows_[thread() / 4];
    return {rows.x + __log2f(rows.z), rows.y + __log2f(rows.w)};
  }

  template <int Registers>
  FOVEA_INLINE void keep(const RunningSum<Values, Registers>& sum) {
    set_rows({sum.reference[0], sum.reference[1], sum.weight[0], sum.weight[1]});
    float4* mine = out_ + thread();
#pragma unroll
    for (int i = 0; i < Values; i += 4) {
      mine[i / 4 * kGroupThreads] = {sum.out[i], sum.out[i + 1], sum.out[i + 2], sum.out[i + 3]};
    }
  }

  template <int Registers>
  FOVEA_INLINE void add_to(RunningSum<Values, Registers>& sum) const {
    const float4 rows = rows_[thread() / 4];
    const PerRow kept_reference{rows.x, rows.y};
    const PerRow kept_weight{rows.z, rows.w};
    const float4* mine = out_ + thread();
    PerRow of_kept;
    PerRow of_sum;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float both = fmaxf(kept_reference[row], sum.reference[row]);
      of_kept[row] = fast_exp2(kept_reference[row] - both);
      of_sum[row] = fast_exp2(sum.reference[row] - both);
      sum.reference[row] = both;
      sum.weight[row] = sum.weight[row] * of_sum[row] + kept_weight[row] * of_kept[row];
    }
#pragma unroll
    for (int i = 0; i < Values; i += 4) {
      const float4 four = mine[i / 4 * kGroupThreads];
      const float kept[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sum.out[i + j] = sum.out[i + j] * of_sum[row_of(j)] + kept[j] * of_kept[row_of(j)];
      }
    }
  }

 private:
  static FOVEA_INLINE unsigned thread() { return thread_index() % kGroupThreads; }

  FOVEA_INLINE void set_rows(float4 rows) {
    __syncwarp();
    if (thread() % 4 == 0) rows_[thread() / 4] = rows;
    __syncwarp();
  }

  float4 out_[Values / 4 * kGroupThreads];
  /// Both rows' references, then their weights: the same for four neighbouring lanes.
  float4 rows_[kGroupThreads / 4];
};

}  // namespace fovea::cuda::sm90

// The softmax for 16-bit values, whose weights are true exponentials.
#pragma once

#include "cuda/attend/softmax.cuh"
#include "cuda/finish/store.cuh"

namespace fovea::cuda {

/// `High` weights lie at the top of fp16's range, for callers whose own type has a wider one. That
/// keeps the small weights beside a sink, and rescales a little more often.
template <class T, int Channels, int Keys, bool High = false>
class WideSoftmax : public RunningSum<Channels / 2> {
 public:
  static constexpr WeightRange kRange{
      .fresh = High ? 11 : 0, .most = High ? 15.5F : 8, .tight = High};
  using Weights = std::uint32_t[Keys / 4];

  FOVEA_INLINE void make_room(const PerRow& peak, unsigned flags) {
    if ((flags & kOpensStretch) != 0) {
      this->restart(peak, kRange, [](int /*row*/, float /*top*/) { return 0.0F; });
    } else {
      this->admit(peak, kRange);
    }
  }

  /// Whether this thread's scores, times positive factors, fit under the reference as it is.
  [[nodiscard]] FOVEA_INLINE bool has_room(const float (&scores)[Keys / 2],
                                           const PerRow& factors) const {
    bool fits = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference = this->reference[row];
      fits &= fmaf(largest_by_bits(scores, row), factors[row], -reference) <= kRange.most;
      fits &= reference <= kHuge;
    }
    return fits;
  }

  /// `less(i, reference)` is the thread's score `i`, less its row's reference.
  template <class Less>
  FOVEA_INLINE void weigh(Weights& weights, Less less) {
#pragma unroll
    for (int i = 0; i < Keys / 2; i += 2) {
      const int row = row_of(i);
      const float first = fast_exp2(less(i, this->reference[row]));
      const float second = fast_exp2(less(i + 1, this->reference[row]));
      this->weight[row] += first + second;
      weights[i / 2] = pack_pair<T>(first, second);
    }
  }

  /// Until this, `weight` is the thread's own part of each row's.
  FOVEA_INLINE void gather_weights() {
    this->weight = {quad_sum(this->weight[0]), quad_sum(this->weight[1])};
  }

  /// Exact attention's finish.
  template <bool Routed>
  FOVEA_INLINE void store(const StoreParams& p, const Tile& tile, bool valid) {
    gather_weights();
    PerRow lse;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!valid) this->weight[row] = NAN;
      lse[row] = this->reference[row] + __log2f(this->weight[row]);
    }
    PerRow factor = add_sink<Routed>(p, tile, lse);
#pragma unroll
    for (int row = 0; row < 2; ++row) factor[row] *= __fdividef(1, this->weight[row]);
    store_rows<Channels / 2, Routed>(p, tile, lse, [&](int i) {
      return this->weight[row_of(i)] == 0 ? 0 : this->out[i] * factor[row_of(i)];
    });
  }
};

}  // namespace fovea::cuda

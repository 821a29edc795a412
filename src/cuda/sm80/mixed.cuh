// The more accurate 8-bit number format: INT8 or E4M3 scores, with fp16 weights and values.
#pragma once

#include "cuda/attend/eight_bit.cuh"
#include "cuda/attend/wide_softmax.cuh"
#include "cuda/sm80/products.cuh"
#include "cuda/sm80/sources.cuh"

namespace fovea::cuda::sm80 {

template <QkFormat Kind, Tiling Tiles>
class Mixed : public EightBit<Kind, BlockSource<PvFormat::k16Bit, Tiles>> {
  using Base = EightBit<Kind, BlockSource<PvFormat::k16Bit, Tiles>>;
  using Base::kBlocks, Base::kChannels, Base::kKeys;
  using Sum = WideSoftmax<__half, kChannels, kKeys, true>;
  /// An integer product comes added to this float's bits, and so needs no conversion.
  static constexpr float kShift = Base::kIntegers ? ByteWeights::kShift : 0;

 public:
  using StepNotes = Base::StepNotes;
  using Scores = Base::Scores;
  using Weights = Sum::Weights;
  static constexpr bool kRuns = kHasFp8 || Base::kIntegers;
  static constexpr bool kShortCut = true;

  static FOVEA_INLINE void multiply(Scores (&scores)[Tiles.parts], const void* q, const void* k) {
    multiply_keys<typename Base::Element, CoreMatrices<Tiles.head_dim>>(scores, q, k,
                                                                        __float_as_uint(kShift));
  }

  static FOVEA_INLINE void add_values(Mixed* parts, const Weights (&weights)[Tiles.parts],
                                      const void* values) {
    if constexpr (Tiles.halves) {
      if (add_in_halves(parts, weights, values)) return;
    }
    multiply_values<__half, kChannels>(weights, values,
                                       [&](int part) { return parts[part].sum_.out; });
    // The tensor cores sum the weights too. Each of a row's four lanes keeps a quarter.
    constexpr std::uint32_t kQuarters[2] = {0x34003400, 0x34003400};
#pragma unroll
    for (int part = 0; part < Tiles.parts; ++part) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < kKeys / 4; i += 4) mma<__half>(sums, weights[part] + i, kQuarters);
      parts[part].sum_.weight[0] += sums[0];
      parts[part].sum_.weight[1] += sums[2];
    }
  }

  FOVEA_INLINE Mixed(const Base::P& p, const Tile& part) : Base(p, part) {}

  FOVEA_INLINE bool fits(const Scores& scores, PerRow (&factors)[kBlocks],
                         const StepNotes& notes) const {
    if (!Base::kIntegers || kBlocks > 1) return false;
    factors[0] = this->factors_of(notes, 0);
    bool fits = this->p_.operands.shared_scales;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor = factors[0][row];
      const float peak = (largest_by_bits(scores, row) - kShift) * factor;
      fits &= factor <= kMostFactor && peak - sum_.reference[row] <= Sum::kRange.most;
    }
    return fits;
  }

  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, PerRow (&factors)[kBlocks], unsigned flags,
                           const StepNotes& notes, const Modifier& modifier, int first_row) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) factors[block] = this->factors_of(notes, block);
    return this->template to_floats<Base::kIntegers>(scores, factors, flags, notes, modifier,
                                                     first_row);
  }

  FOVEA_INLINE void make_room(const PerRow& peak) { sum_.make_room(peak, 0); }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const PerRow (&factors)[kBlocks],
                          bool fit) {
    PerRow lead;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      lead[row] = fmaf(fit ? kShift : 0, factors[0][row], sum_.reference[row]);
    }
    float exact[kKeys / 2];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const float factor = factors[i / kPerBlock][row_of(i)];
      exact[i] = fast_exp2(fmaf(__uint_as_float(scores[i]), factor, -lead[row_of(i)]));
    }
    if constexpr (Tiles.halves) own_sums_ = row_sums(exact);
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2)
      weights[i / 2] = pack_pair<__half>(exact[i], exact[i + 1]);
  }

  FOVEA_INLINE void finish(const Tile& part, bool valid) {
    sum_.gather_weights();
    this->store(sum_, part, valid);
  }

 private:
  /// Up to this, the rounding of `kShift * factor` moves a weight by at most 0.1%.
  static constexpr float kMostFactor = 0x1p-9F;

  /// Scaling a step's weights down to fit fp16 sums would lose those that lie far below its
  /// largest, as beside a sink. If some thread has only such weights, this does nothing and returns
  /// false.
  static FOVEA_INLINE bool add_in_halves(Mixed* parts, const Weights (&weights)[Tiles.parts],
                                         const void* values) {
    constexpr float kLeastShare = 0x1p-14F;
    PerRow units[Tiles.parts];
    bool loses = false;
#pragma unroll
    for (int i = 0; i < 2 * Tiles.parts; ++i) {
      const float own = parts[i / 2].own_sums_[i % 2];
      const float total = quad_sum(own);
      loses |= own < kLeastShare * total;
      // A padding key's value may be the largest in fp16. The inverse is an fp16 number too.
      units[i / 2][i % 2] = unit_to_fit(fmaxf(total, 0x1p-17F), 0.5F);
    }
    if (any_lane(loses)) return false;
    Weights fitted[Tiles.parts];
#pragma unroll
    for (int i = 0; i < 2 * Tiles.parts; ++i) {
      const int part = i / 2, row = i % 2;
      parts[part].sum_.weight[row] += parts[part].own_sums_[row];
      const __half2 inverse = __float2half2_rn(inverse_of_power(units[part][row]));
#pragma unroll
      for (int pair = row; pair < kKeys / 4; pair += 2) {
        const __half2 scaled = reinterpret_cast<const __half2&>(weights[part][pair]) * inverse;
        fitted[part][pair] = reinterpret_cast<const std::uint32_t&>(scaled);
      }
    }
    multiply_values_in_halves<kChannels>(fitted, values, [&](int part, int group, HalfSums sums) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        parts[part].sum_.out[4 * group + i] += sums[i] * units[part][row_of(i)];
    });
    return true;
  }

  Sum sum_;
  /// Of this thread's weights in the latest step, for `add_in_halves`.
  PerRow own_sums_{};
};

}  // namespace fovea::cuda::sm80

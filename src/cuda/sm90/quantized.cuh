// The fastest number format: 8-bit scores, with E4M3 weights and values.
#pragma once

#include "cuda/sm90/quantized_scores.cuh"
#include "cuda/sm90/totals.cuh"

namespace fovea::cuda::sm90 {

template <QkFormat Kind, Tiling Tiles>
class Quantized : public QuantizedScores<Kind, PvFormat::kFp8, Tiles> {
  using Base = QuantizedScores<Kind, PvFormat::kFp8, Tiles>;
  using Base::kBlocks, Base::kChannels, Base::kKeys, Base::kValueBlockBytes, Base::kValues,
      Base::p_;
  /// log2 of 224 and of 448, the largest E4M3 number.
  static constexpr WeightRange kRange{.fresh = 7.807355F, .most = 8.807355F};

  using ValueOp = std::conditional_t<kChannels == 64, gmma::MMA_64x72x32_F32E4M3E4M3_RS_TN<>,
                                     gmma::MMA_64x136x32_F32E4M3E4M3_RS_TN<>>;

 public:
  using P = Base::P;
  using StepNotes = Base::StepNotes;
  using Scores = Base::Scores;
  using Weights = std::uint32_t[kKeys / 8];
  using GroupMemory = Totals<kValues>;

  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const Step<kBlocks>& step,
                                       std::uint8_t* to, Barrier& done, bool has_ones) {
    const int bytes = kValueBlockBytes - (has_ones ? Base::kOnesBytes : 0);
    Team<Tiles>::fetch(step.blocks, [&](int i, int block, auto... members) {
      done.copy(to + i * kValueBlockBytes, Base::value_block(p, tile, step, block), bytes,
                members...);
    });
  }

  FOVEA_INLINE Quantized(const P& p, const Tile& tile, GroupMemory& totals)
      : Base(p, tile), totals_(totals) {
    totals_.clear();
  }

  static FOVEA_INLINE int window(const P& p) { return p.operands.window; }

  FOVEA_INLINE void skip_step(unsigned flags) {
    if ((flags & kOpensWindow) != 0) sum_.clear();
  }

  FOVEA_INLINE void end_step(unsigned flags) {
    if ((flags & kClosesWindow) == 0) return;
    if ((flags & kFirstWindow) == 0) totals_.add_to(sum_);
    if ((flags & kLastStep) == 0) totals_.keep(sum_);
  }

  /// What the softmax needs of the notes, read while the score product runs.
  struct Preview {
    /// This thread's weights can come from ByteWeights, with these factors for each block.
    bool as_bytes;
    PerRow factors[kBlocks];
  };
  [[nodiscard]] FOVEA_INLINE Preview preview(unsigned flags, const StepNotes& notes) const {
    Preview preview{};
    // Dropped keys are stored so that they need no mask.
    preview.as_bytes =
        Kind == QkFormat::kInt8 && p_.operands.shared_scales && (flags & (kBiased | kCut)) == 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      preview.factors[block] = this->factors_of(notes, block);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        preview.as_bytes &= preview.factors[block][row] <= ByteWeights::kMostFactor;
      }
    }
    return preview;
  }

  [[nodiscard]] FOVEA_INLINE bool fits(const Scores& scores, const Preview& preview,
                                       unsigned flags) const {
    if (Kind != QkFormat::kInt8) return false;
    // No branch comes before the peak, so the compiler keeps it for `mask`.
    const PerRow peak = peak_of_products(scores, preview.factors);
    bool fits = preview.as_bytes && (flags & kOpensWindow) == 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) fits &= peak[row] - sum_.reference[row] <= kRange.most;
    return !any_lane(!fits);
  }

  /// Applies the masks, and returns each row's peak.
  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned flags, const StepNotes& notes,
                           const Modifier& modifier) const {
    preview.as_bytes =
        Kind == QkFormat::kInt8 && !Modifier::kActive && !any_lane(!preview.as_bytes);
    return preview.as_bytes ? peak_of_products(scores, preview.factors)
                            : this->to_floats(scores, preview.factors, flags, notes, modifier);
  }

  FOVEA_INLINE void make_room(const PerRow& peak, unsigned flags) {
    if ((flags & kOpensWindow) == 0) return sum_.admit(peak, kRange);
    // Room above a window's first peak saves most later raises, and costs the smallest weights as
    // much range. So a row takes it only as far as its sum is known to exceed that peak. Whole
    // powers of two leave the peak's weight exact.
    constexpr float kMostRoom = 2;
    const PerRow earlier = totals_.lse();
    sum_.restart(peak, kRange, [&](int row, float top) {
      const float excess = fmaxf(__log2f(quad_sum(fast_exp2(peak[row] - top))), earlier[row] - top);
      return fminf(rintf(fmaxf(excess, 0)), kMostRoom);
    });
  }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const Preview& preview) {
    const auto& factors = preview.factors;
    if (preview.as_bytes) {
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const std::uint32_t* s = scores + first_of_bytes(i);
        const ByteWeights bytes(factors[i / 8][i % 2], sum_.reference[i % 2]);
        weights[i] = bytes(s[0], s[1], s[4], s[5]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const auto weight = [&](int offset) {
          const float score = __uint_as_float(scores[first_of_bytes(i) + offset]);
          return fast_exp2(fmaf(score, factors[i / 8][i % 2], -sum_.reference[i % 2]));
        };
        weights[i] = pack_fp8(weight(0), weight(1), weight(4), weight(5));
      }
    }
  }

  FOVEA_INLINE void add_values(Weights& weights, const void* values, unsigned flags) {
    const bool opens_window = (flags & kOpensWindow) != 0;
    const auto v = Descriptor::core_matrices(values, kBlock);
    // The rows of ones put this step's sums of weights here. They are as large as the accumulator
    // can ever be, so they would lose the most by staying in it.
    float& first_weight = sum_.out[value_at(0, kValues / 2)] = 0;
    float& second_weight = sum_.out[value_at(1, kValues / 2)] = 0;
    pin(weights);
    pin(sum_.out);
    start(sum_.out, [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        const std::uint32_t* w = weights + 4 * i;
        mma<ValueOp>(sum_.out, i > 0 || !opens_window, w[0], w[1], w[2], w[3],
                     v.at(i / 2 * kValueBlockBytes + i % 2 * 256));
      }
    });
    await(sum_.out);
    sum_.weight[0] += first_weight;
    sum_.weight[1] += second_weight;
  }

  FOVEA_INLINE void finish(const Tile& tile, bool valid) { this->store(sum_, tile, valid); }

 private:
  static FOVEA_INLINE PerRow peak_of_products(const Scores& scores,
                                              const PerRow (&factors)[kBlocks]) {
    PerRow peak;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto at = [&](int column) {
          return static_cast<int>(scores[block * kPerBlock + value_at(row, column)]);
        };
        int most = max(at(0), at(1));
#pragma unroll
        for (int column = 2; column < 16; column += 2) {
          most = __vimax3_s32(most, at(column), at(column + 1));
        }
        const float score = static_cast<float>(most) * factors[block][row];
        peak[row] = block == 0 ? score : fmaxf(peak[row], score);
      }
    }
    return peak;
  }

  GroupMemory& totals_;
  RunningSum<kValues, kValues + kWeightRows / 2> sum_;
};

}  // namespace fovea::cuda::sm90

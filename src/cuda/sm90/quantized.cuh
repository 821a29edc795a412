// The fastest number format: 8-bit scores, with E4M3 weights and values.
#pragma once

#include "cuda/attend/stretch.cuh"
#include "cuda/attend/widened.cuh"
#include "cuda/sm90/quantized_scores.cuh"
#include "cuda/sm90/totals.cuh"

namespace fovea::cuda::sm90 {

template <QkFormat Kind, Tiling Tiles>
class Quantized : public QuantizedScores<Kind, PvFormat::kFp8, Tiles> {
  using Base = QuantizedScores<Kind, PvFormat::kFp8, Tiles>;
  using Base::kBlocks, Base::kChannels, Base::kKeys, Base::kValues, Base::p_;
  static constexpr WeightRange kRange{.fresh = detail::kFreshWeight, .most = detail::kMostWeight};

  using ValueOp = std::conditional_t<kChannels == 64, gmma::MMA_64x72x32_F32E4M3E4M3_RS_TN<>,
                                     gmma::MMA_64x136x32_F32E4M3E4M3_RS_TN<>>;

 public:
  using Source = Base::Source;
  using P = Base::P;
  using StepNotes = Base::StepNotes;
  using Scores = Base::Scores;
  using Weights = std::uint32_t[kKeys / 8];
  using GroupMemory = Totals<kValues>;

  /// Only INT8 waits early for its values. In the other formats they arrive too late for that.
  static constexpr StepOrder kOrder{
      .early_values = Base::kIntegers, .sinks = true, .own_softmax = Base::kMakesBytes};

  FOVEA_INLINE Quantized(const P& p, const Tile& tile, int steps, GroupMemory& totals)
      : Base(p, tile), totals_(totals) {
    totals_.clear(steps);
  }

  /// The steps to a stretch of the tile's head, found by a whole warp.
  static FOVEA_INLINE int stretch(const P& p, const Tile& tile) {
    return stretch_of(p.operands.kv.leans, Source::kv_head(p, tile), Tiles.head_dim,
                      p.store.head_dim);
  }

  FOVEA_INLINE void end_step(unsigned flags) {
    if ((flags & (kClosesStretch | kChecksStretch)) == 0) [[likely]]
      return;
    if ((flags & kClosesStretch) == 0 && !loses_too_much()) return;
    ones(0) = sum_.weight[0];
    ones(1) = sum_.weight[1];
    totals_.add_to(sum_);
    if ((flags & kLastStep) != 0) return;
    totals_.keep(sum_);
    sum_.clear();
  }

  struct Preview {
    /// This thread's weights can come from ByteWeights, with these factors for each block.
    bool as_bytes;
    PerRow factors[kBlocks];
  };
  [[nodiscard]] FOVEA_INLINE Preview preview(unsigned flags, const StepNotes& notes) const {
    Preview preview{};
    // Dropped keys are stored so that they need no mask.
    preview.as_bytes =
        Base::kMakesBytes && p_.operands.shared_scales && (flags & (kBiased | kCut)) == 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      preview.factors[block] = this->factors_of(notes, block);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        preview.as_bytes &= preview.factors[block][row] <= detail::kMostByteFactor;
      }
    }
    return preview;
  }

  [[nodiscard]] FOVEA_INLINE bool fits(const Scores& scores, const Preview& preview,
                                       unsigned /*flags*/) const {
    if (!Base::kMakesBytes) return false;
    // No branch comes before the peak, so the compiler keeps it for `mask`.
    const PerRow peak = peak_of_products(scores, preview.factors);
    bool fits = preview.as_bytes;
#pragma unroll
    for (int row = 0; row < 2; ++row) fits &= peak[row] - sum_.reference[row] <= kRange.most;
    return !any_lane(!fits);
  }

  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned flags, const StepNotes& notes,
                           const Modifier& modifier) const {
    const bool small = Base::has_small_value(notes);
    preview.as_bytes =
        Base::kMakesBytes && !modifier.changes(flags) && !any_lane(!preview.as_bytes || small);
    return preview.as_bytes ? peak_of_products(scores, preview.factors)
                            : this->template to_floats<Base::kMakesBytes>(scores, preview.factors,
                                                                          flags, notes, modifier);
  }

  /// A step with a sink goes straight to the totals. For the product that the warpgroup shares, its
  /// keys are then hidden.
  FOVEA_INLINE void take_sinks(Scores& scores, Preview& preview, PerRow& peak,
                               const StepNotes& notes, auto await_values) {
    if (preview.as_bytes) return;
    const bool small = Base::has_small_value(notes);
    if (!any_lane(small)) return;
    const PerRow earlier{sum_.reference[0] + kRange.fresh, sum_.reference[1] + kRange.fresh};
    const bool sink = has_sink(peak, small, earlier);
    if (sink) {
      peak = widened_reference(peak);
      weigh_widened(scores, preview.factors, peak);
    }
    // Asking again keeps the assembler from mixing the exponentials with the product, and spilling.
    if (!any_lane(sink)) return;
    totals_.add(WidenedProduct<kChannels, kBlocks>(scores, await_values()), peak);
    // Those were ordinary loads, of values that TMA will overwrite.
    fence_async();
    peak = {-INFINITY, -INFINITY};
#pragma unroll
    for (std::uint32_t& score : scores) score = __float_as_uint(-INFINITY);
#pragma unroll
    for (PerRow& factor : preview.factors) factor = {1, 1};
  }

  FOVEA_INLINE void make_room(const PerRow& peak, unsigned /*flags*/) {
    if (any_lane(sum_.weight[0] != 0 || sum_.weight[1] != 0)) return sum_.admit(peak, kRange);
    const PerRow earlier = totals_.lse();
    sum_.restart(peak, kRange, [&](int row, float top) {
      const float own = top + __log2f(quad_sum(fast_exp2(peak[row] - top)));
      return detail::room_above(top, fmaxf(own, earlier[row]));
    });
  }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const Preview& preview) const {
    if (preview.as_bytes) return weigh_bytes(weights, scores, preview.factors);
    weigh_exponentials(weights, scores, preview.factors);
  }

  /// All of the above, in an order that takes a step that fits straight to its bytes. A second test
  /// on the way costs 2%, and a second copy of `weigh_bytes` costs routed attention 6%.
  FOVEA_INLINE void softmax(Weights& weights, Scores& scores, Preview& preview, unsigned flags,
                            const StepNotes& notes, const Unmodified& modifier, auto release_keys,
                            auto await_values) {
    if constexpr (Tiles.routed && Base::kIntegers) {
      if ((flags & (kProxies | kCut)) != 0) [[unlikely]] {
        if ((flags & kProxies) != 0) {
          fold_biases(scores, preview, notes);
        } else {
          hide_filler(scores, preview, flags, notes);
        }
      }
    }
    if (!fits(scores, preview, flags)) [[unlikely]] {
      PerRow peak = mask(scores, preview, flags, notes, modifier);
      take_sinks(scores, preview, peak, notes, await_values);
      make_room(peak, flags);
      if (!preview.as_bytes) {
        release_keys();
        return weigh_exponentials(weights, scores, preview.factors);
      }
    }
    release_keys();
    weigh_bytes(weights, scores, preview.factors);
  }

  FOVEA_INLINE void add_values(Weights& weights, const void* values, unsigned /*flags*/) {
    const auto v = Descriptor::core_matrices(values, kBlock);
    // The rows of ones put this step's sums of weights here. They are as large as the accumulator
    // can ever be, so they would lose the most by staying in it.
    ones(0) = ones(1) = 0;
    pin(weights);
    pin(sum_.out);
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        const std::uint32_t* w = weights + 4 * i;
        wgmma<ValueOp>(sum_.out, true, w[0], w[1], w[2], w[3],
                       v.at(i / 2 * Source::kValueBlockBytes + i % 2 * 256));
      }
    });
    await_wgmma(sum_.out);
    sum_.weight[0] += ones(0);
    sum_.weight[1] += ones(1);
  }

  FOVEA_INLINE void finish(const Tile& tile, bool valid) {
    if (const float* leans = p_.operands.kv.leans; leans != nullptr) {
      leans += Source::first_channel(p_, tile) + tile.slice * kChannels + first_column();
      const PerRow loss{detail::loss_of(ones(0), probe(0)), detail::loss_of(ones(1), probe(1))};
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const float2 lean =
            __ldg(reinterpret_cast<const float2*>(leans + column_offset(own_column_of(i))));
        sum_.out[i] = detail::restored(sum_.out[i], loss[row_of(i)], lean.x);
        sum_.out[i + 1] = detail::restored(sum_.out[i + 1], loss[row_of(i)], lean.y);
      }
    }
    this->store(sum_, tile, valid);
  }

 private:
  /// A route of an odd length ends in half a step. If that is all its cut, it needs no other mask.
  FOVEA_INLINE void hide_filler(Scores& scores, Preview& preview, unsigned flags,
                                const StepNotes& notes) const {
    const Step<kBlocks>& step = notes.step;
    if (any_lane(step.blocks[1] * kBlock < step.end ||
                 (step.blocks[0] + 1) * kBlock > step.diagonal))
      return;
    preview.as_bytes = this->preview(flags & ~kCut, notes).as_bytes;
#pragma unroll
    for (int i = kPerBlock; i < 2 * kPerBlock; ++i) scores[i] = __float_as_uint(-INFINITY);
  }

  /// Adds the proxies' biases to their products, in units of the factors. Their weights can then be
  /// bytes, like those of the keys.
  FOVEA_INLINE void fold_biases(Scores& scores, Preview& preview, const StepNotes& notes) const {
    constexpr float kLeastFactor = 0x1p-60F;
    bool able = this->p_.operands.shared_scales;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const float factor = preview.factors[i / 2][i % 2];
      able &= factor >= kLeastFactor && factor <= detail::kMostByteFactor;
    }
    if (any_lane(!able)) return;
    preview.as_bytes = true;
    const int sharer = own_block();
    const int first = PreparedOrder::first();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto hidden = static_cast<unsigned>(notes.hidden[block].from[sharer] >> first);
      const PerRow inverse{fast_inverse(preview.factors[block][0]),
                           fast_inverse(preview.factors[block][1])};
#pragma unroll
      for (int start = 0; start < kPerBlock / 2; start += 4) {
        const float4 four =
            *reinterpret_cast<const float4*>(notes.bias + block * kBlock + first + start);
        float biases[4] = {four.x, four.y, four.z, four.w};
        pin(biases);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float bias = (hidden >> (start + i) & 1) != 0 ? -INFINITY : biases[i];
#pragma unroll
          for (int row = 0; row < 2; ++row) {
            std::uint32_t& score = scores[block * kPerBlock + value_at(row, start + i)];
            score = __float_as_uint(fmaf(bias, inverse[row], __uint_as_float(score)));
          }
        }
      }
    }
  }

  FOVEA_INLINE void weigh_bytes(Weights& weights, const Scores& scores,
                                const PerRow (&factors)[kBlocks]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const std::uint32_t* s = scores + first_of_bytes(i);
      const ByteWeights bytes(factors[i / 8][i % 2], sum_.reference[i % 2]);
      weights[i] = bytes(s[0], s[1], s[4], s[5]);
    }
  }

  FOVEA_INLINE void weigh_exponentials(Weights& weights, const Scores& scores,
                                       const PerRow (&factors)[kBlocks]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const auto weight = [&](int offset) {
        const float score = __uint_as_float(scores[first_of_bytes(i) + offset]);
        return fast_exp2(fmaf(score, factors[i / 8][i % 2], -sum_.reference[i % 2]));
      };
      weights[i] = pack_fp8(weight(0), weight(1), weight(4), weight(5));
    }
  }

  /// A row's sums over the rows of ones and over the probe.
  FOVEA_INLINE float& ones(int row) { return sum_.out[value_at(row, kValues / 2)]; }
  FOVEA_INLINE float& probe(int row) { return sum_.out[value_at(row, kValues / 2 + 1)]; }

  FOVEA_INLINE bool loses_too_much() {
    const auto loses = [&](const PerRow& fair) {
      bool any = false;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        any |= detail::loses_too_much(sum_.weight[row], probe(row), fair[row]);
      return any_lane(any);
    };
    // Most stretches pass without a look at shared memory.
    return loses({0, 0}) && loses(totals_.fair_weight(sum_.reference));
  }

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
        const float score = (__int_as_float(most) - ByteWeights::kShift) * factors[block][row];
        peak[row] = block == 0 ? score : fmaxf(peak[row], score);
      }
    }
    return peak;
  }

  GroupMemory& totals_;
  GroupMemory::Sum sum_;
};

}  // namespace fovea::cuda::sm90

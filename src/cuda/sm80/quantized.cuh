// The fastest number format: INT8 or E4M3 scores, with E4M3 weights and values.
#pragma once

#include "cuda/attend/eight_bit.cuh"
#include "cuda/attend/widened.cuh"
#include "cuda/sm80/products.cuh"
#include "cuda/sm80/sources.cuh"

namespace fovea::cuda::sm80 {

/// Sums E4M3 values a step at a time: each step's weights fill the format's range, and its product,
/// whose accumulator is coarse, is added to the output in fp32. With `Halves` that one is fp16.
template <int Channels, int Keys, bool Halves>
class ByteSum : public RunningSum<Channels / 2> {
 public:
  using Weights = std::uint32_t[Keys / 8];

  FOVEA_INLINE void make_room(const PerRow& peak) {
    this->admit(peak, {.fresh = 0, .most = 8});
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      own_[row] = fmaxf(quad_max(peak[row]) - kTop, detail::kNoScore);
      share_[row] = fast_exp2(own_[row] - this->reference[row]);
    }
  }

  template <class Less>
  FOVEA_INLINE void weigh(Weights& weights, Less less) {
    float exact[Keys / 2];
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      exact[i] = fast_exp2(less(i, own_[row_of(i)]));
    }
    if constexpr (Halves) {
      const PerRow sums = row_sums(exact);
      PerRow inverse;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        // Rounding adds at most a sixteenth, and 136 times 448 is finite in fp16.
        const float unit = unit_to_fit(fmaxf(quad_sum(sums[row]), 0x1p-100F), 128);
        share_[row] *= unit;
        inverse[row] = inverse_of_power(unit);
      }
#pragma unroll
      for (int i = 0; i < Keys / 2; ++i) exact[i] *= inverse[row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < Keys / 8; ++i) {
      const float* x = exact + first_of_bytes(i);
      weights[i] = pack_fp8(x[0], x[1], x[4], x[5]);
    }
  }

  /// Adds a step with a sink at once, and leaves zeros for `add`.
  FOVEA_INLINE void add_widened(Weights& weights,
                                const WidenedProduct<Channels, Keys / kBlock>& step,
                                const PerRow& own) {
#pragma unroll
    for (int row = 0; row < 2; ++row) share_[row] = fast_exp2(own[row] - this->reference[row]);
    // Unrolled, this would make the whole loop spill. So the output goes round, four at a time.
#pragma unroll 1
    for (int group = 0; group < Channels / 8; ++group) {
      float product[4] = {};
      step.add_to(product, group);
      take(product, 0);
      float turned[Channels / 2];
#pragma unroll
      for (int i = 0; i < Channels / 2; ++i) turned[i] = this->out[(i + 4) % (Channels / 2)];
#pragma unroll
      for (int i = 0; i < Channels / 2; ++i) this->out[i] = turned[i];
    }
    float ones[4] = {};
    step.add_to(ones, Channels / 8);
    take(ones, Channels / 8);
#pragma unroll
    for (std::uint32_t& four : weights) four = 0;
  }

  /// Adds the product for the 8 channels from `8 * group`, or for the rows of ones after them.
  FOVEA_INLINE void add(const Weights& weights, const Matrices (&values)[Keys / kBlock],
                        int group) {
    std::conditional_t<Halves, HalfSums, float[4]> product{};
#pragma unroll
    for (int i = 0; i < Keys / 32; ++i) {
      const std::uint32_t* b = values[i / 2].of + i % 2 * 2;
      if constexpr (Halves) {
        product.template add<__nv_fp8_e4m3>(weights + 4 * i, b);
      } else {
        mma<__nv_fp8_e4m3>(product, weights + 4 * i, b);
      }
    }
    take(product, group);
  }

 private:
  /// log2 of a step's largest weight.
  static constexpr float kTop = 8;

  FOVEA_INLINE void take(const auto& product, int group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (group < Channels / 8) {
        this->out[4 * group + i] += product[i] * share_[row_of(i)];
      } else if (i % 2 == 0) {
        this->weight[row_of(i)] += product[i] * share_[row_of(i)];
      }
    }
  }

  /// This step's own reference, and what a unit of its weights is worth in the sum.
  PerRow own_, share_;
};

template <QkFormat Kind, Tiling Tiles>
class Quantized : public EightBit<Kind, BlockSource<PvFormat::kFp8, Tiles>> {
  using Base = EightBit<Kind, BlockSource<PvFormat::kFp8, Tiles>>;
  using Base::kBlocks, Base::kChannels, Base::kKeys;
  using Sum = ByteSum<kChannels, kKeys, Tiles.halves>;

 public:
  using StepNotes = Base::StepNotes;
  using Scores = Base::Scores;
  using Weights = Sum::Weights;
  static constexpr bool kRuns = kHasFp8;
  static constexpr bool kShortCut = false;

  static FOVEA_INLINE void multiply(Scores (&scores)[Tiles.parts], const void* q, const void* k) {
    multiply_keys<typename Base::Element, CoreMatrices<Tiles.head_dim>>(scores, q, k);
  }

  static FOVEA_INLINE void add_values(Quantized* parts, const Weights (&weights)[Tiles.parts],
                                      const void* values) {
    const unsigned v = shared_address(values) + core_matrix_offset(lane() % 8, lane() / 8, kBlock);
#pragma unroll
    for (int group = 0; group <= kChannels / 8; ++group) {
      Matrices b[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        b[i] = Matrices::load(v + i * Base::Source::kValueBlockBytes + group * 8 * kBlock);
      }
#pragma unroll
      for (int part = 0; part < Tiles.parts; ++part) parts[part].sum_.add(weights[part], b, group);
    }
  }

  FOVEA_INLINE Quantized(const Base::P& p, const Tile& part) : Base(p, part) {}

  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, PerRow (&factors)[kBlocks], unsigned flags,
                           const StepNotes& notes, const Modifier& modifier, int first_row) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) factors[block] = this->factors_of(notes, block);
    return this->to_floats(scores, factors, flags, notes, modifier, first_row);
  }

  FOVEA_INLINE void weigh(Weights& weights, Scores& scores, const PerRow (&factors)[kBlocks],
                          const PerRow& peak, const StepNotes& notes, const void* values) {
    sum_.make_room(peak);
    const auto less = [&](int i, float reference) {
      return fmaf(__uint_as_float(scores[i]), factors[i / kPerBlock][row_of(i)], -reference);
    };
    const bool small = Base::has_small_value(notes);
    if (any_lane(small) && has_sink(peak, small, {detail::kNoScore, detail::kNoScore})) {
      const PerRow own = widened_reference(peak);
      weigh_widened(scores, factors, own);
      return sum_.add_widened(weights, {scores, values}, own);
    }
    sum_.weigh(weights, less);
  }

  FOVEA_INLINE void finish(const Tile& part, bool valid) { this->store(sum_, part, valid); }

 private:
  Sum sum_;
};

}  // namespace fovea::cuda::sm80

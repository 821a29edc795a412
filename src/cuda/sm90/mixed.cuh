// The more accurate 8-bit number format: 8-bit scores, with fp16 weights and values.
#pragma once

#include "cuda/sm90/quantized_scores.cuh"
#include "cuda/sm90/wide_sum.cuh"

namespace fovea::cuda::sm90 {

template <QkFormat Kind, Tiling Tiles>
class Mixed : public QuantizedScores<Kind, PvFormat::k16Bit, Tiles> {
  using Base = QuantizedScores<Kind, PvFormat::k16Bit, Tiles>;
  using Base::kBlocks;
  using Sum = WideSum<__half, Base::kChannels, Base::kKeys>;

 public:
  using P = Base::P;
  using StepNotes = Base::StepNotes;
  using Scores = Base::Scores;
  using Weights = Sum::Weights;
  struct GroupMemory {};

  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const Step<kBlocks>& step,
                                       std::uint8_t* to, Barrier& done) {
    Cluster<Tiles>::fetch(step.blocks, [&](int i, int block, auto... multicast) {
      const std::uint8_t* from = Base::value_block(p, tile, step, block);
#pragma unroll
      for (int panel = 0; panel < Base::kChannels / 64; ++panel) {
        copy_bulk(to + panel * Sum::kPanelBytes + i * kBoxBytes, from + panel * kBoxBytes,
                  kBoxBytes, done, multicast...);
      }
    });
  }

  FOVEA_INLINE Mixed(const P& p, const Tile& tile, int /*steps*/, GroupMemory& /*memory*/)
      : Base(p, tile) {}

  static FOVEA_INLINE int stretch(const P& /*p*/, const Tile& /*tile*/) { return Sum::kStretch; }
  FOVEA_INLINE void end_step(unsigned /*flags*/) {}

  /// What the softmax needs of the notes, read while the score product runs.
  struct Preview {
    PerRow factors[kBlocks];
  };
  [[nodiscard]] FOVEA_INLINE Preview preview(unsigned /*flags*/, const StepNotes& notes) const {
    return {{this->factors_of(notes, 0), this->factors_of(notes, 1)}};
  }

  /// The products always need turning into floats.
  static FOVEA_INLINE bool fits(const Scores& /*scores*/, const Preview& /*preview*/,
                                unsigned /*flags*/) {
    return false;
  }

  /// Applies the masks, and returns each row's peak.
  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned flags, const StepNotes& notes,
                           const Modifier& modifier) const {
    return this->to_floats(scores, preview.factors, flags, notes, modifier);
  }

  FOVEA_INLINE void make_room(const PerRow& peak, unsigned flags) { sum_.make_room(peak, flags); }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const Preview& preview) {
    sum_.weigh(weights, [&](int i, float reference) {
      return fmaf(__uint_as_float(scores[i]), preview.factors[i / kPerBlock][row_of(i)],
                  -reference);
    });
  }

  FOVEA_INLINE void add_values(Weights& weights, const void* values, unsigned flags) {
    sum_.add_values(weights, values, flags);
  }

  FOVEA_INLINE void finish(const Tile& tile, bool valid) {
    sum_.gather_weights();
    this->store(sum_, tile, valid);
  }

 private:
  Sum sum_;
};

}  // namespace fovea::cuda::sm90

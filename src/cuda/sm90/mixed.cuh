// The more accurate 8-bit number format: 8-bit scores, with fp16 weights and values.
#pragma once

#include "cuda/sm90/quantized_scores.cuh"
#include "cuda/sm90/wide_sum.cuh"

namespace fovea::cuda::sm90 {

template <QkFormat Kind, Tiling Tiles>
class Mixed : public QuantizedScores<Kind, PvFormat::k16Bit, Tiles>,
              public WideSum<__half, slice_channels(Tiles.head_dim), Tiles.blocks * kBlock, true> {
  using Base = QuantizedScores<Kind, PvFormat::k16Bit, Tiles>;
  using Base::kBlocks;
  using Sum = Mixed::WideSum;

 public:
  using StepNotes = Base::StepNotes;
  using Scores = Base::Scores;
  struct GroupMemory {};
  static constexpr StepOrder kOrder{};

  FOVEA_INLINE Mixed(const Base::P& p, const Tile& tile, int /*steps*/, GroupMemory& /*memory*/)
      : Base(p, tile) {}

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

  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned flags, const StepNotes& notes,
                           const Modifier& modifier) const {
    return this->to_floats(scores, preview.factors, flags, notes, modifier);
  }

  FOVEA_INLINE void weigh(Sum::Weights& weights, const Scores& scores, const Preview& preview) {
    Sum::weigh(weights, [&](int i, float reference) {
      return fmaf(__uint_as_float(scores[i]), preview.factors[i / kPerBlock][row_of(i)],
                  -reference);
    });
  }

  FOVEA_INLINE void finish(const Tile& tile, bool valid) {
    Sum::gather_weights();
    Base::store(*this, tile, valid);
  }
};

}  // namespace fovea::cuda::sm90

// The 16-bit number format.
#pragma once

#include "cuda/sm90/format.cuh"
#include "cuda/sm90/gathered_source.cuh"
#include "cuda/sm90/tensor_source.cuh"
#include "cuda/sm90/wide_sum.cuh"

namespace fovea::cuda::sm90 {

/// The gathering fp16 kernel serves bf16 queries too, so its weights need all the range they can
/// get.
template <class T, Tiling Tiles>
class Exact : public WideSum<T, Panels<Tiles>::kChannels, Tiles.blocks * kBlock,
                             Tiles.gathers && std::is_same_v<T, __half>> {
  static constexpr int D = Tiles.head_dim, kKeys = Tiles.blocks * kBlock;
  using Sum = Exact::WideSum;

  static constexpr int kHalf = std::is_same_v<T, __half> ? 1 : 0;
  static constexpr auto kK = gmma::Major::K;
  using ScoreOp =
      Pick<2 * (Tiles.blocks - 1) + kHalf, gmma::MMA_64x64x16_F32BF16BF16_SS<kK, kK>,
           gmma::MMA_64x64x16_F32F16F16_SS<kK, kK>, gmma::MMA_64x128x16_F32BF16BF16_SS<kK, kK>,
           gmma::MMA_64x128x16_F32F16F16_SS<kK, kK>>;

 public:
  using Source = std::conditional_t<Tiles.gathers, GatheredSource<T, Tiles>, TensorSource<Tiles>>;
  using P = Source::P;
  using StepNotes = Source::StepNotes;
  using Scores = float[kKeys / 2];
  struct GroupMemory {
    /// The loop has no register to spare for it.
    float scale;
    /// What a unit of each gathered query is worth.
    [[no_unique_address]] std::array<float, Tiles.gathers ? kBlock : 0> units;
  };

  /// Narrow products are too short to hide a whole softmax for each warpgroup, one after the other.
  static constexpr StepOrder kOrder{.late_turn = D == 64};

  FOVEA_INLINE Exact(const P& p, const Tile& /*tile*/, int /*steps*/, GroupMemory& memory)
      : p_(p), memory_(memory) {
    memory.scale = p.operands.scale.get();
  }

  static FOVEA_INLINE void preset(Scores& /*scores*/) {}

  static FOVEA_INLINE void start_scores(Scores& scores, const void* queries, const void* keys) {
    const auto q = Descriptor::swizzled(queries, 0);
    const auto k = Descriptor::swizzled(keys, 0);
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        wgmma<ScoreOp>(scores, i > 0, q.at(i / 4 * kBoxBytes + i % 4 * 32),
                       k.at(i / 4 * Source::kPanelBytes + i % 4 * 32));
      }
    });
  }

  struct Preview {
    bool plain;
    PerRow factors[Tiles.blocks];
  };
  [[nodiscard]] FOVEA_INLINE Preview preview(unsigned flags, const StepNotes& /*notes*/) const {
    const float scale = memory_.scale;
    Preview preview{.plain = (flags & kMaskFlags) == 0 && scale > 0};
#pragma unroll
    for (PerRow& factor : preview.factors) {
      factor = {scale, scale};
      if constexpr (Tiles.gathers) {
        const int row = first_row() % kBlock;
        factor = {scale * memory_.units[row], scale * memory_.units[row + 8]};
      }
    }
    return preview;
  }

  [[nodiscard]] FOVEA_INLINE bool fits(const Scores& scores, const Preview& preview,
                                       unsigned flags) const {
    if (!preview.plain || (flags & kOpensStretch) != 0) return false;
    return !any_lane(!Sum::has_room(scores, preview.factors[0]));
  }

  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned /*flags*/,
                           const StepNotes& notes, const Modifier& modifier) const {
    return modify<TokenOrder>(scores, preview.factors, preview.plain, notes, modifier);
  }

  FOVEA_INLINE void weigh(Sum::Weights& weights, const Scores& scores, const Preview& preview) {
    Sum::weigh(weights, [&](int i, float reference) {
      return fmaf(scores[i], preview.factors[0][row_of(i)], -reference);
    });
  }

  FOVEA_INLINE void finish(const Tile& tile, bool valid) {
    Sum::template store<Tiles.routed>(p_.store, tile, valid);
  }

 private:
  const P& p_;
  const GroupMemory& memory_;
};

}  // namespace fovea::cuda::sm90

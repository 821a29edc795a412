// INT8 or E4M3 scores from prepared blocks, for both 8-bit number formats.
#pragma once

#include "cuda/attend/eight_bit.cuh"
#include "cuda/sm90/block_source.cuh"
#include "cuda/sm90/format.cuh"

namespace fovea::cuda::sm90 {

template <QkFormat Kind, PvFormat Pv, Tiling Tiles>
class QuantizedScores : public EightBit<Kind, BlockSource<Pv, Tiles>> {
  static_assert(Tiles.blocks == 2, "the products below span 128 keys");
  static constexpr int D = Tiles.head_dim;
  using Base = EightBit<Kind, BlockSource<Pv, Tiles>>;
  using ScoreOp = Switch<Kind, Case<QkFormat::kInt8, gmma::MMA_64x128x32_S32S8S8_SS_TN>,
                         Case<QkFormat::kFp8, gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>>>;

 public:
  using Scores = Base::Scores;

  /// Whether weights can be `ByteWeights`. The products are then summed on top of their `kShift`.
  static constexpr bool kMakesBytes = Base::kIntegers && Pv == PvFormat::kFp8;

  static FOVEA_INLINE void preset(Scores& scores) {
    if constexpr (kMakesBytes) {
#pragma unroll
      for (std::uint32_t& score : scores) score = __float_as_uint(ByteWeights::kShift);
      pin(scores);
    }
  }

  static FOVEA_INLINE void start_scores(Scores& scores, const void* queries, const void* keys) {
    const auto q = Descriptor::core_matrices(queries, D);
    const auto k = Descriptor::core_matrices(keys, D);
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < D / 32; ++i)
        wgmma<ScoreOp>(scores, kMakesBytes || i > 0, q.at(256 * i), k.at(256 * i));
    });
  }

 protected:
  FOVEA_INLINE QuantizedScores(const Base::P& p, const Tile& tile) : Base(p, tile) {}
};

}  // namespace fovea::cuda::sm90

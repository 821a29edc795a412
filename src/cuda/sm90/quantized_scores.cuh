// INT8 or E4M3 scores from prepared blocks, for both 8-bit number formats.
#pragma once

#include "cuda/attend/eight_bit.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/params.cuh"

namespace fovea::cuda::sm90 {

template <QkFormat Kind, PvFormat Pv, Tiling Tiles>
class QuantizedScores : public EightBit<Kind, Pv, Tiles.head_dim, Tiles.blocks, Tiles.routed()> {
  static_assert(Tiles.blocks == 2, "the products below span 128 keys");
  using Base = EightBit<Kind, Pv, Tiles.head_dim, Tiles.blocks, Tiles.routed()>;
  using ScoreOp =
      std::conditional_t<Kind == QkFormat::kFp8, gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>,
                         gmma::MMA_64x128x32_S32S8S8_SS_TN>;

 public:
  using Base::D, Base::kBlocks, Base::kKeys, Base::kValueBlockBytes;
  using P = Base::P;
  using StepNotes = Base::StepNotes;
  using KeyStep = Base::KeyStep;
  using Scores = Base::Scores;

  static constexpr Tiling kTiling = Tiles;
  static constexpr int kQueryBytes = kBlock * D;
  static constexpr int kKeyBytes = kKeys * D;
  static constexpr int kValueBytes = kBlocks * kValueBlockBytes;
  static constexpr bool kInPlace = false;
  /// A block of E4M3 values ends in its rows of ones.
  static constexpr int kOnesBytes = Pv == PvFormat::kFp8 ? kWeightRows * kBlock : 0;
  /// Whether the loop waits for a step's values while its scores are multiplied, and not after its
  /// softmax. Larger values arrive too late for that.
  static constexpr bool kEarlyValues = Kind == QkFormat::kInt8 && Pv == PvFormat::kFp8;
  static constexpr bool kLateTurn = false;

  /// Whether weights can be `ByteWeights`. The products are then summed on top of their `kShift`.
  static constexpr bool kMakesBytes = Kind == QkFormat::kInt8 && Pv == PvFormat::kFp8;

  /// Of one block of keys.
  static FOVEA_INLINE int scale_bytes(const P& p) {
    return (p.operands.shared_scales ? kBlock / kSharedScaleKeys : kBlock) * sizeof(float);
  }

  static FOVEA_INLINE void load_queries(const P& p, const Tile& tile, int group, std::uint8_t* to,
                                        Barrier& done) {
    copy_bulk(to, Base::queries(p, tile, group), kQueryBytes, done);
  }

  static FOVEA_INLINE void load_keys(const P& p, const Tile& tile, const KeyStep& step,
                                     std::uint8_t* to, StepNotes& notes, Barrier& done) {
    Cluster<Tiles>::fetch(step.blocks, [&](int i, int block, auto... multicast) {
      const QuantizedRows k = Base::keys(p, tile, step, block);
      copy_bulk(to + i * kBlock * D, k.blocks, kBlock * D, done, multicast...);
      copy_bulk(notes.scales + i * kBlock, k.scales, scale_bytes(p), done, multicast...);
    });
  }

  /// This runs while the warpgroup would otherwise only wait for its keys.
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
  FOVEA_INLINE QuantizedScores(const P& p, const Tile& tile) : Base(p, tile) {}
};

}  // namespace fovea::cuda::sm90

// The 16-bit number format, in which TMA reads the caller's tensors.
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/params.cuh"
#include "cuda/sm90/wide_sum.cuh"

namespace fovea::cuda::sm90 {

template <class T, Tiling Tiles>
class Exact {
  static constexpr int D = Tiles.head_dim;
  static constexpr int kKeys = Tiles.blocks * kBlock;
  static constexpr int kPanels = D / 64;
  using Sum = WideSum<T, D, kKeys>;
  static constexpr int kPanelBytes = Sum::kPanelBytes;

  static constexpr int kHalf = std::is_same_v<T, __half> ? 1 : 0;
  static constexpr auto kK = gmma::Major::K;
  using ScoreOp =
      Pick<2 * (Tiles.blocks - 1) + kHalf, gmma::MMA_64x64x16_F32BF16BF16_SS<kK, kK>,
           gmma::MMA_64x64x16_F32F16F16_SS<kK, kK>, gmma::MMA_64x128x16_F32BF16BF16_SS<kK, kK>,
           gmma::MMA_64x128x16_F32F16F16_SS<kK, kK>>;

 public:
  using Operands = ExactOperands;
  using P = Params<Operands>;
  using StepNotes = Notes<Tiles.blocks>;
  using KeyStep = Step<Tiles.blocks>;
  using Scores = float[kKeys / 2];
  using Weights = Sum::Weights;
  struct GroupMemory {};

  static constexpr Tiling kTiling = Tiles;
  static constexpr int kSlices = 1;
  static constexpr int kQueryBytes = kPanels * kBoxBytes;
  static constexpr int kKeyBytes = kPanels * kPanelBytes;
  static constexpr int kValueBytes = kKeyBytes;
  static constexpr int kScaleBytes = 0;
  /// The caller's V may hold anything at a dropped key, and zero times NaN is NaN.
  /// Routes lead to a copy with zeros there.
  static constexpr bool kClearsValues = !Tiles.routed();

  static FOVEA_INLINE void load_queries(const P& p, const Tile& tile, int group, std::uint8_t* to,
                                        Barrier& done) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      done.copy_box(to + panel * kBoxBytes, p.operands.q,
                    {panel * 64, tile.first_row + group * kBlock, tile.head, tile.batch});
    }
  }

  static FOVEA_INLINE void load_keys(const P& p, const Tile& tile, const KeyStep& step,
                                     std::uint8_t* to, StepNotes& /*notes*/, Barrier& done) {
    load_blocks(of_proxies<Tiles>(step) ? p.operands.k_proxies : p.operands.k, tile, step, to,
                done);
  }

  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const KeyStep& step,
                                       std::uint8_t* to, Barrier& done) {
    load_blocks(of_proxies<Tiles>(step) ? p.operands.v_proxies : p.operands.v, tile, step, to,
                done);
  }

  /// Zeroes the row of the step's `key`. Neighbouring keys start in different banks.
  static FOVEA_INLINE void clear_value(std::uint8_t* values, int key) {
#pragma unroll 1
    for (int unit = 0; unit < kRowBytes / 16; ++unit) {
      std::uint8_t* to = values + key * kRowBytes + ((unit + key) & 7) * 16;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        *reinterpret_cast<uint4*>(to + panel * kPanelBytes) = {};
      }
    }
  }

  FOVEA_INLINE Exact(const P& p, const Tile& /*tile*/, GroupMemory& /*memory*/) : p_(p) {}

  static FOVEA_INLINE int window(const P& /*p*/) { return Sum::kWindow; }
  FOVEA_INLINE void skip_step(unsigned /*flags*/) {}
  FOVEA_INLINE void end_step(unsigned /*flags*/) {}

  static FOVEA_INLINE void start_scores(Scores& scores, const void* queries, const void* keys) {
    const auto q = Descriptor::swizzled(queries, 0);
    const auto k = Descriptor::swizzled(keys, 0);
    start(scores, [&] {
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        mma<ScoreOp>(scores, i > 0, q.at(i / 4 * kBoxBytes + i % 4 * 32),
                     k.at(i / 4 * kPanelBytes + i % 4 * 32));
      }
    });
  }

  /// What the softmax needs of the notes, read while the score product runs.
  struct Preview {
    bool plain;
    PerRow factors[Tiles.blocks];
  };
  [[nodiscard]] FOVEA_INLINE Preview preview(unsigned flags, const StepNotes& /*notes*/) const {
    Preview preview{.plain = (flags & kMaskFlags) == 0 && p_.operands.scale > 0};
#pragma unroll
    for (PerRow& factor : preview.factors) factor = {p_.operands.scale, p_.operands.scale};
    return preview;
  }

  /// Applies the masks, and returns each row's peak.
  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned /*flags*/,
                           const StepNotes& notes, const Modifier& modifier) const {
    return modify<TokenOrder>(scores, preview.factors, preview.plain, notes, modifier);
  }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const Preview& preview,
                          const PerRow& peak, unsigned flags) {
    sum_.weigh(weights, peak, flags, [&](int i, float reference) {
      return fmaf(scores[i], preview.factors[0][row_of(i)], -reference);
    });
  }

  FOVEA_INLINE void add_values(Weights& weights, const void* values, unsigned flags) {
    sum_.add_values(weights, values, flags);
  }

  FOVEA_INLINE void finish(const Tile& tile, bool valid) {
    sum_.template store<Tiles.routed()>(p_.store, tile, valid);
  }

 private:
  static FOVEA_INLINE void load_blocks(const CUtensorMap& map, const Tile& tile,
                                       const KeyStep& step, std::uint8_t* to, Barrier& done) {
#pragma unroll
    for (int block = 0; block < Tiles.blocks; ++block) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        done.copy_box(to + panel * kPanelBytes + block * kBoxBytes, map,
                      {panel * 64, step.blocks[block] * kBlock, tile.kv_head, tile.batch});
      }
    }
  }

  const P& p_;
  Sum sum_;
};

}  // namespace fovea::cuda::sm90

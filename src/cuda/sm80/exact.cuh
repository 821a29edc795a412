// The 16-bit number format.
#pragma once

#include "cuda/attend/wide_softmax.cuh"
#include "cuda/sm80/products.cuh"
#include "cuda/sm80/sources.cuh"

namespace fovea::cuda::sm80 {

template <class T, Tiling Tiles>
class Exact {
  static constexpr int kBlocks = Tiles.blocks, kChannels = TensorSource<Tiles>::kChannels;
  using Sum = WideSoftmax<T, kChannels, kBlocks * kBlock>;

 public:
  using Source = TensorSource<Tiles>;
  using P = Source::P;
  using StepNotes = Source::StepNotes;
  using Scores = float[kBlocks * kPerBlock];
  using Weights = Sum::Weights;
  static constexpr bool kRuns = true, kShortCut = true;

  /// Widens a step's keys or values, if they are E4M3.
  static FOVEA_INLINE void widen(const P& p, std::uint8_t* blocks) {
    if (p.operands.k.dtype != DType::kFloat8E4M3) return;
    widen_tokens<T, kBlocks * Source::kKeyBlockBytes>(blocks);
  }

  template <bool Adds = false>
  static FOVEA_INLINE void multiply(Scores (&scores)[Tiles.parts], const void* q, const void* k) {
    multiply_keys<T, Swizzled<2 * kChannels>, Adds>(scores, q, k);
  }

  static FOVEA_INLINE void add_values(Exact* parts, const Weights (&weights)[Tiles.parts],
                                      const void* values) {
    multiply_values<T, kChannels>(weights, values, [&](int part) { return parts[part].sum_.out; });
  }

  FOVEA_INLINE Exact(const P& p, const Tile& /*part*/) : p_(p) {}

  FOVEA_INLINE bool fits(const Scores& scores, PerRow (&factors)[kBlocks],
                         const StepNotes& /*notes*/) const {
    const float scale = p_.operands.scale.get();
    factors[0] = {scale, scale};
    return sum_.has_room(scores, factors[0]) & (scale > 0);
  }

  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, PerRow (&factors)[kBlocks], unsigned flags,
                           const StepNotes& notes, const Modifier& modifier, int first_row) const {
    const float scale = p_.operands.scale.get();
#pragma unroll
    for (PerRow& factor : factors) factor = {scale, scale};
    const bool plain = (flags & kMaskFlags) == 0 && scale > 0;
    return modify<TokenOrder>(scores, factors, plain, notes, modifier, first_row);
  }

  FOVEA_INLINE void make_room(const PerRow& peak) { sum_.make_room(peak, 0); }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const PerRow (&factors)[kBlocks],
                          bool /*fit*/) {
    sum_.weigh(weights, [&](int i, float reference) {
      return fmaf(scores[i], factors[0][row_of(i)], -reference);
    });
  }

  FOVEA_INLINE void finish(const Tile& part, bool valid) {
    sum_.template store<Tiles.routed>(p_.store, part, valid);
  }

 private:
  const P& p_;
  Sum sum_;
};

}  // namespace fovea::cuda::sm80

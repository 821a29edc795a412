// The 16-bit number format, which reads the caller's tensors.
#pragma once

#include "cuda/attend/params.cuh"
#include "cuda/attend/wide_softmax.cuh"
#include "cuda/sm80/kernels.hpp"
#include "cuda/sm80/products.cuh"

namespace fovea::cuda::sm80 {

struct ExactOperands {
  View q, k, v, k_proxies, v_proxies;
  /// The softmax scale in log2 units.
  float scale;
};

/// An object is one block of queries; the static members work on a whole tile.
template <class T, Tiling Tiles>
class Exact {
  static constexpr int D = Tiles.head_dim;
  static constexpr int kBlocks = Tiles.blocks;
  using Sum = WideSoftmax<T, D, kBlocks * kBlock>;

 public:
  using P = Params<ExactOperands>;
  using StepNotes = Notes<kBlocks>;
  using Scores = float[kBlocks * kPerBlock];
  using Weights = Sum::Weights;

  static constexpr Tiling kTiling = Tiles;
  static constexpr bool kRuns = true;
  static constexpr int kSlices = 1;
  static constexpr int kKeyBlockBytes = kBlock * D * 2;
  static constexpr int kValueBlockBytes = kKeyBlockBytes;

  static FOVEA_INLINE void load_queries(const P& p, const Tile& part, std::uint8_t* to) {
    const View& q = p.operands.q;
    copy_tokens<D>(to, q, q.offset(part.batch, part.first_row, part.head), p.store.head_dim,
                   [&](int row) { return row < part.rows; });
  }

  static FOVEA_INLINE void load_keys(const P& p, const Tile& tile, const Step<kBlocks>& step, int i,
                                     std::uint8_t* to, StepNotes& /*notes*/) {
    const View& k = of_proxies(step) ? p.operands.k_proxies : p.operands.k;
    load_block(p, k, tile, step, i, to, [](int /*key*/) { return true; });
  }

  /// The caller's V may hold anything at a dropped key, so that is not read.
  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const StepNotes& notes, int i,
                                       std::uint8_t* to) {
    const View& v = of_proxies(notes.step) ? p.operands.v_proxies : p.operands.v;
    const bool drops = (notes.step.flags & kDrops) != 0;
    load_block(p, v, tile, notes.step, i, to,
               [&](int key) { return !drops || notes.bias[i * kBlock + key] != -INFINITY; });
  }

  static FOVEA_INLINE void multiply(Scores (&scores)[Tiles.parts], const void* q, const void* k) {
    multiply_keys<T, Swizzled<2 * D>>(scores, q, k);
  }

  static FOVEA_INLINE void add_values(Exact* parts, const Weights (&weights)[Tiles.parts],
                                      const void* values) {
    multiply_values<T, D>(weights, values, [&](int part) { return parts[part].sum_.out; });
  }

  FOVEA_INLINE Exact(const P& p, const Tile& /*part*/) : p_(p) {}

  /// Applies the masks to `scores * factors`, and returns each row's peak.
  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, PerRow (&factors)[kBlocks], unsigned flags,
                           const StepNotes& notes, const Modifier& modifier, int first_row) const {
    const float scale = p_.operands.scale;
#pragma unroll
    for (PerRow& factor : factors) factor = {scale, scale};
    const bool plain = (flags & kMaskFlags) == 0 && scale > 0;
    return modify<TokenOrder>(scores, factors, plain, notes, modifier, first_row);
  }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const PerRow (&factors)[kBlocks],
                          const PerRow& peak) {
    sum_.weigh(weights, peak, 0, [&](int i, float reference) {
      return fmaf(scores[i], factors[0][row_of(i)], -reference);
    });
  }

  FOVEA_INLINE void finish(const Tile& part, bool valid) {
    sum_.template store<Tiles.routed>(p_.store, part, valid);
  }

 private:
  static FOVEA_INLINE bool of_proxies(const Step<kBlocks>& step) {
    return Tiles.routed && (step.flags & kProxies) != 0;
  }

  template <class Kept>
  static FOVEA_INLINE void load_block(const P& p, const View& view, const Tile& tile,
                                      const Step<kBlocks>& step, int i, std::uint8_t* to,
                                      Kept kept) {
    const int first = step.blocks[i] * kBlock;
    const int keys = (of_proxies(step) ? p.walk.proxies.tokens : step.end) - first;
    copy_tokens<D>(to, view, view.offset(tile.batch, first, tile.kv_head), p.store.head_dim,
                   [&](int key) { return key < keys && kept(key); });
  }

  const P& p_;
  Sum sum_;
};

}  // namespace fovea::cuda::sm80

// The arithmetic that every 8-bit number format shares: its scores' scales, and its finish.
#pragma once

#include "cuda/attend/prepared_blocks.cuh"

namespace fovea::cuda {

/// Register `i` of E4M3 weights holds one row of four of the thread's columns: this value, and
/// those 1, 4 and 5 after it.
FOVEA_INLINE constexpr int first_of_bytes(int i) { return value_at(i % 2, i / 2 * 4); }

/// `Blocks` is a family's loads of `PreparedBlocks`.
template <QkFormat Kind, class Blocks>
class EightBit {
 public:
  using Source = Blocks;
  using P = Params<QuantizedOperands>;
  using StepNotes = Source::StepNotes;
  using Element =
      Switch<Kind, Case<QkFormat::kInt8, std::int8_t>, Case<QkFormat::kFp8, __nv_fp8_e4m3>>;
  static constexpr bool kIntegers = std::is_integral_v<Element>;
  static constexpr int kBlocks = Source::kBlocks, kKeys = kBlocks * kBlock;
  static constexpr int kChannels = Source::kChannels, kValues = kChannels / 2;
  /// The bits of integers or of floats.
  using Scores = std::uint32_t[kKeys / 2];

 protected:
  FOVEA_INLINE EightBit(const P& p, const Tile& tile)
      : p_(p), query_scale_(per_query(p.operands.q.scales, tile)) {}

  /// What turns the thread's products of a block into scores, if its keys share a scale.
  [[nodiscard]] FOVEA_INLINE PerRow factors_of(const StepNotes& notes, int block) const {
    const float key_scale = fabsf(notes.scales[block * kBlock + lane() % 4]);
    return {key_scale * query_scale_[0], key_scale * query_scale_[1]};
  }

  /// Whether one of the thread's keys has a small value.
  static FOVEA_INLINE bool has_small_value(const StepNotes& notes) {
    unsigned signs = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      signs |= __float_as_uint(notes.scales[block * kBlock + thread_index() % 4]);
    }
    return static_cast<int>(signs) < 0;
  }

  /// Replaces the products with the bits of masked scores, to be read times `factors`. Returns
  /// their peak.
  template <bool Shifted = false, class Modifier>
  FOVEA_INLINE PerRow to_floats(Scores& products, PerRow (&factors)[kBlocks], unsigned flags,
                                const StepNotes& notes, const Modifier& modifier,
                                int first_row = 0) const {
    float scores[kKeys / 2];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (Shifted) {
        scores[i] = __uint_as_float(products[i]) - ByteWeights::kShift;
      } else {
        scores[i] = kIntegers ? static_cast<float>(static_cast<int>(products[i]))
                              : __uint_as_float(products[i]);
      }
    }
    if (!kIntegers || !p_.operands.shared_scales) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        each_with_key<PreparedOrder>(scores + block * kPerBlock, notes.scales + block * kBlock,
                                     [](float& score, float scale) { score *= fabsf(scale); });
        factors[block] = query_scale_;
      }
    }
    const PerRow peak = modify<PreparedOrder>(scores, factors, (flags & kMaskFlags) == 0, notes,
                                              modifier, first_row);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) products[i] = __float_as_uint(scores[i]);
    return peak;
  }

  /// Stores the tile's rows, given a sum whose weights cover whole rows.
  template <int Registers>
  FOVEA_INLINE void store(const RunningSum<kValues, Registers>& sum, const Tile& tile,
                          bool valid) const {
    PerRow inverse;
    // A mask, since the stores leave no predicate free.
    unsigned kept[2];
    PerRow lse = per_query(p_.operands.shifts, tile);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float weight = valid ? sum.weight[row] : NAN;
      inverse[row] = __fdividef(1, weight);
      lse[row] = weight == 0 ? -INFINITY : lse[row] + sum.reference[row] + __log2f(weight);
      kept[row] = weight == 0 ? 0 : ~0U;
    }
    const PerRow gain = add_sink<Source::kRouted>(p_.store, tile, lse);
    const ValueChannel* channels = p_.operands.kv.channels + Source::first_channel(p_, tile) +
                                   tile.slice * kChannels + first_column();
    store_rows<kValues, Source::kRouted>(p_.store, tile, lse, [&](int i) {
      const int row = row_of(i);
      // Read-only, so that the load need not wait for the stores before it.
      const auto channel = __builtin_bit_cast(
          ValueChannel,
          __ldg(reinterpret_cast<const float4*>(channels + column_offset(own_column_of(i)))));
      const float value = fmaf(sum.out[i] * inverse[row], channel.scale, channel.offset);
      // Rounding can leave V's range, which no average does; in fp16 that could overflow.
      const float within = min_or_nan(max_or_nan(value, channel.low), channel.high);
      return __uint_as_float(__float_as_uint(within * gain[row]) & kept[row]);
    });
  }

  const P& p_;

 private:
  [[nodiscard]] FOVEA_INLINE PerRow per_query(const float* numbers, const Tile& tile) const {
    const int row = first_row();
    const float* first =
        numbers + Source::query_block(p_, tile, row / kBlock) * kBlock + row % kBlock;
    return {first[0], first[8]};
  }

  PerRow query_scale_;
};

}  // namespace fovea::cuda

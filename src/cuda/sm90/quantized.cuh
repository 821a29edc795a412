// The 8-bit number formats: INT8 or E4M3 scores, E4M3 weights and values, from prepared blocks.
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/params.cuh"
#include "cuda/sm90/totals.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fovea::cuda::sm90 {

template <QkFormat Kind, Tiling Tiles>
class Quantized {
  static_assert(Tiles.blocks == 2, "the products below span 128 keys");
  static constexpr int D = Tiles.head_dim;
  static constexpr int kBlocks = Tiles.blocks;
  static constexpr int kKeys = kBlocks * kBlock;
  static constexpr int kChannels = slice_channels(D);
  static constexpr int kValues = kChannels / 2;
  static constexpr int kValueBlockBytes = value_block_bytes(D);
  /// log2 of 224 and of 448, the largest E4M3 number.
  static constexpr WeightRange kRange{.fresh = 7.807355F, .most = 8.807355F};

  using ScoreOp =
      std::conditional_t<Kind == QkFormat::kFp8, gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>,
                         gmma::MMA_64x128x32_S32S8S8_SS_TN>;
  using ValueOp = std::conditional_t<kChannels == 64, gmma::MMA_64x72x32_F32E4M3E4M3_RS_TN<>,
                                     gmma::MMA_64x136x32_F32E4M3E4M3_RS_TN<>>;

 public:
  using Operands = QuantizedOperands;
  using P = Params<Operands>;
  struct StepNotes : Notes<kBlocks> {
    alignas(16) float scales[kKeys];
  };
  using KeyStep = Step<kBlocks>;
  /// The bits of integers or of floats.
  using Scores = std::uint32_t[kKeys / 2];
  using Weights = std::uint32_t[kKeys / 8];
  using GroupMemory = Totals<kValues>;

  static constexpr Tiling kTiling = Tiles;
  static constexpr int kSlices = D / kChannels;
  static constexpr int kQueryBytes = kBlock * D;
  static constexpr int kKeyBytes = kKeys * D;
  static constexpr int kValueBytes = kBlocks * kValueBlockBytes;
  static constexpr int kScaleBytes = kKeys * sizeof(float);
  static constexpr bool kClearsValues = false;

  static FOVEA_INLINE void load_queries(const P& p, const Tile& tile, int group, std::uint8_t* to,
                                        Barrier& done) {
    done.copy(to, p.operands.q.blocks + query_block(p, tile, group) * kQueryBytes, kQueryBytes);
  }

  static FOVEA_INLINE void load_keys(const P& p, const Tile& tile, const KeyStep& step,
                                     std::uint8_t* to, StepNotes& notes, Barrier& done) {
    const QuantizedRows& k = source(p, step).k;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const std::int64_t row = key_block(p, kv_head(p, tile), step, i) * kBlock;
      done.copy(to + i * kBlock * D, k.blocks + row * D, kBlock * D);
      done.copy(notes.scales + i * kBlock, k.scales + row, kBlock * sizeof(float));
    }
  }

  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const KeyStep& step,
                                       std::uint8_t* to, Barrier& done) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const auto block = key_block(p, kv_head(p, tile) * kSlices + tile.slice, step, i);
      done.copy(to + i * kValueBlockBytes, source(p, step).v + block * kValueBlockBytes,
                kValueBlockBytes);
    }
  }

  FOVEA_INLINE Quantized(const P& p, const Tile& tile, GroupMemory& totals)
      : p_(p), totals_(totals), query_scale_(per_query(p.operands.q.scales, tile)) {
    totals_.clear();
  }

  static FOVEA_INLINE int window(const P& p) { return p.operands.window; }

  FOVEA_INLINE void skip_step(unsigned flags) {
    if ((flags & kOpensWindow) != 0) sum_.clear();
  }

  FOVEA_INLINE void end_step(unsigned flags) {
    if ((flags & kClosesWindow) == 0) return;
    if ((flags & kFirstWindow) == 0) totals_.add_to(sum_);
    if ((flags & kLastStep) == 0) totals_.keep(sum_);
  }

  static FOVEA_INLINE void start_scores(Scores& scores, const void* queries, const void* keys) {
    const auto q = Descriptor::core_matrices(queries, D);
    const auto k = Descriptor::core_matrices(keys, D);
    start(scores, [&] {
#pragma unroll
      for (int i = 0; i < D / 32; ++i) mma<ScoreOp>(scores, i > 0, q.at(256 * i), k.at(256 * i));
    });
  }

  /// What the softmax needs of the notes, read while the score product runs.
  struct Preview {
    /// The step's weights come from ByteWeights, with these factors for each block.
    bool as_bytes;
    PerRow factors[kBlocks];
  };
  [[nodiscard]] FOVEA_INLINE Preview preview(unsigned flags, const StepNotes& notes) const {
    Preview preview{};
    // Dropped keys are stored so that they need no mask.
    bool exp2 = !p_.operands.byte_weights || (flags & (kBiased | kCut)) != 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float key_scale = notes.scales[block * kBlock + lane() % 4 * 16];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        preview.factors[block][row] = key_scale * query_scale_[row];
        exp2 |= !(preview.factors[block][row] <= ByteWeights<D>::kMostFactor);
      }
    }
    preview.as_bytes = Kind == QkFormat::kInt8 && !any_lane(exp2);
    return preview;
  }

  /// Applies the masks, and returns each row's peak.
  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned flags, const StepNotes& notes,
                           const Modifier& modifier) const {
    if (Modifier::kActive) preview.as_bytes = false;
    return preview.as_bytes ? peak_of_products(scores, preview.factors)
                            : to_floats(scores, preview.factors, flags, notes, modifier);
  }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const Preview& preview,
                          const PerRow& peak, unsigned flags) {
    const auto& factors = preview.factors;
    if ((flags & kOpensWindow) != 0) {
      sum_.restart(peak, kRange, totals_.reference());
    } else {
      sum_.admit(peak, kRange);
    }
    if (preview.as_bytes) {
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const std::uint32_t* s = scores + first_of(i);
        const ByteWeights<D> bytes(factors[i / 8][i % 2], sum_.reference[i % 2]);
        weights[i] = bytes(s[0], s[1], s[4], s[5]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const auto weight = [&](int offset) {
          const float score = __uint_as_float(scores[first_of(i) + offset]);
          return fast_exp2(fmaf(score, factors[i / 8][i % 2], -sum_.reference[i % 2]));
        };
        weights[i] = pack_fp8(weight(0), weight(1), weight(4), weight(5));
      }
    }
  }

  FOVEA_INLINE void add_values(Weights& weights, const void* values, unsigned flags) {
    const bool opens_window = (flags & kOpensWindow) != 0;
    const auto v = Descriptor::core_matrices(values, kBlock);
    // The rows of ones put this step's sums of weights here. They are as large as the accumulator
    // can ever be, so they would lose the most by staying in it.
    float& first_weight = sum_.out[value_at(0, kValues / 2)] = 0;
    float& second_weight = sum_.out[value_at(1, kValues / 2)] = 0;
    pin(weights);
    pin(sum_.out);
    start(sum_.out, [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        const std::uint32_t* w = weights + 4 * i;
        mma<ValueOp>(sum_.out, i > 0 || !opens_window, w[0], w[1], w[2], w[3],
                     v.at(i / 2 * kValueBlockBytes + i % 2 * 256));
      }
    });
    await(sum_.out);
    sum_.weight[0] += first_weight;
    sum_.weight[1] += second_weight;
  }

  FOVEA_INLINE void finish(const Tile& tile, bool valid) {
    PerRow weight;
    PerRow inverse;
    PerRow lse = per_query(p_.operands.shifts, tile);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weight[row] = valid ? sum_.weight[row] : NAN;
      inverse[row] = __fdividef(1, weight[row]);
      lse[row] =
          weight[row] == 0 ? -INFINITY : lse[row] + sum_.reference[row] + __log2f(weight[row]);
    }
    const ValueChannel* channels = p_.operands.kv.channels + std::int64_t{kv_head(p_, tile)} * D +
                                   tile.slice * kChannels + first_column();
    store_rows<kValues, Tiles.routed()>(p_.store, tile, lse, [&](int i) {
      const int row = row_of(i);
      const ValueChannel channel = channels[column_offset(own_column_of(i))];
      const float value = fmaf(sum_.out[i] * inverse[row], channel.scale, channel.offset);
      // Rounding can leave V's range, which no average does; in fp16 that could overflow.
      return weight[row] == 0 ? 0 : min_or_nan(max_or_nan(value, channel.low), channel.high);
    });
  }

 private:
  static FOVEA_INLINE int kv_head(const P& p, const Tile& tile) {
    return tile.batch * p.operands.kv_heads + tile.kv_head;
  }

  static FOVEA_INLINE const QuantizedKv& source(const P& p, const KeyStep& step) {
    return of_proxies<Tiles>(step) ? p.operands.proxies : p.operands.kv;
  }

  // A block past the last stands in as the last one: its keys are hidden, its rows not stored.
  static FOVEA_INLINE std::int64_t key_block(const P& p, int head, const KeyStep& step, int i) {
    const int blocks = of_proxies<Tiles>(step) ? p.walk.proxies.blocks : p.walk.keys.blocks;
    return head * blocks + min(step.blocks[i], blocks - 1);
  }
  static FOVEA_INLINE std::int64_t query_block(const P& p, const Tile& tile, int group) {
    const int blocks = ceil_div(p.schedule.queries, kBlock);
    return (tile.batch * p.schedule.heads + tile.head) * blocks +
           min(tile.first_row / kBlock + group, blocks - 1);
  }

  [[nodiscard]] FOVEA_INLINE PerRow per_query(const float* numbers, const Tile& tile) const {
    const int row = first_row();
    const float* first = numbers + query_block(p_, tile, row / kBlock) * kBlock + row % kBlock;
    return {first[0], first[8]};
  }

  /// Register `i` of the weights holds one row of four of the thread's columns, from this value.
  static FOVEA_INLINE constexpr int first_of(int i) { return value_at(i % 2, i / 2 * 4); }

  static FOVEA_INLINE PerRow peak_of_products(const Scores& scores,
                                              const PerRow (&factors)[kBlocks]) {
    PerRow peak;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto at = [&](int column) {
          return static_cast<int>(scores[block * kPerBlock + value_at(row, column)]);
        };
        int most = max(at(0), at(1));
#pragma unroll
        for (int column = 2; column < 16; column += 2) {
          most = __vimax3_s32(most, at(column), at(column + 1));
        }
        const float score = static_cast<float>(most) * factors[block][row];
        peak[row] = block == 0 ? score : fmaxf(peak[row], score);
      }
    }
    return peak;
  }

  /// Replaces the products with the bits of masked scores, to be read times `factors`. Returns
  /// their peak.
  template <class Modifier>
  FOVEA_INLINE PerRow to_floats(Scores& products, PerRow (&factors)[kBlocks], unsigned flags,
                                const StepNotes& notes, const Modifier& modifier) const {
    float scores[kKeys / 2];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = Kind == QkFormat::kFp8 ? __uint_as_float(products[i])
                                         : static_cast<float>(static_cast<int>(products[i]));
    }
    if (Kind == QkFormat::kFp8 || !p_.operands.byte_weights) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        each_with_key<PreparedOrder>(scores + block * kPerBlock, notes.scales + block * kBlock,
                                     [](float& score, float scale) { score *= scale; });
        factors[block] = query_scale_;
      }
    }
    const PerRow peak =
        modify<PreparedOrder>(scores, factors, (flags & kMaskFlags) == 0, notes, modifier);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) products[i] = __float_as_uint(scores[i]);
    return peak;
  }

  const P& p_;
  GroupMemory& totals_;
  PerRow query_scale_;
  RunningSum<kValues, kValues + kWeightRows / 2> sum_;
};

}  // namespace fovea::cuda::sm90

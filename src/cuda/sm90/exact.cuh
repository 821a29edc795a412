// The 16-bit number format, in which TMA reads the caller's tensors.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/params.cuh"
#include "cuda/sm90/wide_sum.cuh"

namespace fovea::cuda::sm90 {

template <class T, Tiling Tiles>
class Exact {
  static constexpr int D = Tiles.head_dim;
  static constexpr int kKeys = Tiles.blocks * kBlock;
  static constexpr int kPanels = D / 64;
  static constexpr int kChannels = D < kMaxSlice ? D : kMaxSlice;
  static constexpr int kValuePanels = kChannels / 64;
  static_assert(!Tiles.routed() || Tiles.blocks == 1, "a step's flags must be one block's");
  using Sum = WideSum<T, kChannels, kKeys>;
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
  struct GroupMemory {
    /// The loop has no register to spare for it.
    float scale;
  };

  static constexpr Tiling kTiling = Tiles;
  static constexpr int kQueryBytes = kPanels * kBoxBytes;
  static constexpr int kKeyBytes = kPanels * kPanelBytes;
  static constexpr int kValueBytes = kValuePanels * kPanelBytes;
  static constexpr int kOnesBytes = 0;
  static constexpr bool kEarlyValues = false;
  static constexpr bool kMakesBytes = false;
  /// Whether a turn starts only after the maxima. Narrow products are too short to hide a whole
  /// softmax for each warpgroup, one after the other.
  static constexpr bool kLateTurn = D == 64;
  /// The caller's K and V may lie in pages. V may hold anything at a dropped key, and zero times
  /// NaN is NaN. Routes lead to a copy with zeros there.
  static constexpr bool kInPlace = !Tiles.routed();

  static FOVEA_INLINE int scale_bytes(const P& /*p*/) { return 0; }

  static FOVEA_INLINE void load_queries(const P& p, const Tile& tile, int group, std::uint8_t* to,
                                        Barrier& done) {
    const int token = tile.origin + tile.first_row + group * kBlock;
    const int batch = p.schedule.requests.exist() ? 0 : tile.batch;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_box(to + panel * kBoxBytes, p.operands.q, {panel * 64, token, tile.head, batch}, done);
    }
  }

  static FOVEA_INLINE void load_keys(const P& p, const Tile& tile, const KeyStep& step,
                                     std::uint8_t* to, StepNotes& /*notes*/, Barrier& done) {
    const CUtensorMap& k = of_proxies<Tiles>(step) ? p.operands.k_proxies : p.operands.k;
    load_blocks<kPanels>(p, k, 0, tile, step, to, done);
  }

  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const KeyStep& step,
                                       std::uint8_t* to, Barrier& done) {
    const CUtensorMap& v = of_proxies<Tiles>(step) ? p.operands.v_proxies : p.operands.v;
    load_blocks<kValuePanels>(p, v, first_channel(tile), tile, step, to, done);
  }

  /// Packed or paged keys come in boxes instead, which a lane each looks up and loads. Past the
  /// request's end a box lies outside the tensor, and reads as zeros.
  static FOVEA_INLINE detail::KeyPlace own_box(const P& p, const detail::KeyMap& map,
                                               const Tile& tile, const KeyStep& step) {
    const int token = step.blocks[0] * kBlock + own_key(p);
    if (!has_box(p) || token >= step.end) return {.page = -1, .slot = 0};
    return map.place(tile.batch, token);
  }

  static FOVEA_INLINE void load_key_box(const P& p, const Tile& tile, detail::KeyPlace box,
                                        std::uint8_t* to, Barrier& done) {
    if (has_box(p))
      load_box<kPanels>(p.operands.k, 0, corner_of(tile, box), to + own_key(p) * kRowBytes, done);
  }

  static FOVEA_INLINE void load_value_box(const P& p, const Tile& tile, detail::KeyPlace box,
                                          std::uint8_t* to, Barrier& done) {
    if (!has_box(p)) return;
    load_box<kValuePanels>(p.operands.v, first_channel(tile), corner_of(tile, box),
                           to + own_key(p) * kRowBytes, done);
  }

  /// Whether TMA brings values that are not the tile's. Past a tensor's own end it writes zeros.
  static FOVEA_INLINE bool loads_dropped(const P& p, const KeyStep& step) {
    const bool ends_early = step.end < (step.blocks[Tiles.blocks - 1] + 1) * kBlock &&
                            (step.end < p.walk.keys.tokens || p.operands.mapped);
    return ends_early || (step.flags & kDrops) != 0;
  }

  /// Zeroes the row of the step's `key`. Neighbouring keys start in different banks.
  static FOVEA_INLINE void clear_value(std::uint8_t* values, int key) {
#pragma unroll 1
    for (int unit = 0; unit < kRowBytes / 16; ++unit) {
      std::uint8_t* to = values + key * kRowBytes + ((unit + key) & 7) * 16;
#pragma unroll
      for (int panel = 0; panel < kValuePanels; ++panel) {
        *reinterpret_cast<uint4*>(to + panel * kPanelBytes) = {};
      }
    }
  }

  /// A packed request's last box of queries runs on into the next request. Warps decide some things
  /// for all their rows at once, so those rows are zeroed, by the warpgroup that has them.
  static FOVEA_INLINE void clear_other_queries(const P& p, const Tile& tile, int group,
                                               std::uint8_t* queries) {
    if (!p.schedule.requests.exist() || (group + 1) * kBlock <= uniform(tile.rows)) return;
    const unsigned row = thread_index() / 2;
    if (row >= tile.rows) {
      auto* half_row = reinterpret_cast<uint4*>(queries) + thread_index() % kGroupThreads * 4;
#pragma unroll 1
      for (int i = 0; i < 4 * kPanels; ++i) half_row[i / 4 * (kBoxBytes / 16) + i % 4] = {};
    }
    fence_async();
    // Lower numbers are the loop's turns.
    sync_named<kGroupThreads>(4 + group);
  }

  FOVEA_INLINE Exact(const P& p, const Tile& /*tile*/, int /*steps*/, GroupMemory& memory)
      : p_(p), memory_(memory) {
    memory.scale = p.operands.scale.get();
  }

  static FOVEA_INLINE int stretch(const P& /*p*/, const Tile& /*tile*/) { return Sum::kStretch; }
  FOVEA_INLINE void end_step(unsigned /*flags*/) {}

  static FOVEA_INLINE void preset(Scores& /*scores*/) {}

  static FOVEA_INLINE void start_scores(Scores& scores, const void* queries, const void* keys) {
    const auto q = Descriptor::swizzled(queries, 0);
    const auto k = Descriptor::swizzled(keys, 0);
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        wgmma<ScoreOp>(scores, i > 0, q.at(i / 4 * kBoxBytes + i % 4 * 32),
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
    const float scale = memory_.scale;
    Preview preview{.plain = (flags & kMaskFlags) == 0 && scale > 0};
#pragma unroll
    for (PerRow& factor : preview.factors) factor = {scale, scale};
    return preview;
  }

  /// Floats that are not negative are ordered like their bits, and integers have a three-way
  /// maximum. That bounds a row's peak from above, in half the instructions.
  [[nodiscard]] FOVEA_INLINE bool fits(const Scores& scores, const Preview& preview,
                                       unsigned flags) const {
    if (!preview.plain || (flags & kOpensStretch) != 0) return false;
    bool fits = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto at = [&](int column) { return __float_as_int(scores[value_at(row, column)]); };
      int most = 0;
#pragma unroll
      for (int column = 0; column < kKeys / 4; column += 2) {
        most = __vimax3_s32(most, at(column), at(column + 1));
      }
      const float reference = sum_.reference[row];
      fits &= fmaf(__int_as_float(most), preview.factors[0][row], -reference) <= Sum::kRange.most;
      fits &= reference <= kHuge;
    }
    return !any_lane(!fits);
  }

  /// Applies the masks, and returns each row's peak.
  template <class Modifier>
  FOVEA_INLINE PerRow mask(Scores& scores, Preview& preview, unsigned /*flags*/,
                           const StepNotes& notes, const Modifier& modifier) const {
    return modify<TokenOrder>(scores, preview.factors, preview.plain, notes, modifier);
  }

  FOVEA_INLINE void make_room(const PerRow& peak, unsigned flags) { sum_.make_room(peak, flags); }

  FOVEA_INLINE void weigh(Weights& weights, const Scores& scores, const Preview& preview) {
    sum_.weigh(weights, [&](int i, float reference) {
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
  static FOVEA_INLINE int first_channel(const Tile& tile) {
    return D > kChannels ? tile.slice * kChannels : 0;
  }
  static FOVEA_INLINE int own_key(const P& p) { return lane() * p.operands.box_keys; }
  static FOVEA_INLINE bool has_box(const P& p) { return p.operands.mapped && own_key(p) < kKeys; }

  /// Where a box lies in its tensor map, after the channel.
  using Corner = int3;
  static FOVEA_INLINE Corner corner_of(const Tile& tile, detail::KeyPlace box) {
    return {box.slot, tile.kv_head, box.page};
  }

  template <int Panels>
  static FOVEA_INLINE void load_box(const CUtensorMap& tensor, int channel, Corner corner,
                                    std::uint8_t* to, Barrier& done, auto... multicast) {
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel) {
      copy_box(to + panel * kPanelBytes, tensor,
               {channel + panel * 64, corner.x, corner.y, corner.z}, done, multicast...);
    }
  }

  template <int Panels>
  static FOVEA_INLINE void load_blocks(const P& p, const CUtensorMap& tensor, int channel,
                                       const Tile& tile, const KeyStep& step, std::uint8_t* to,
                                       Barrier& done) {
    if (kInPlace && p.operands.mapped) return;
    Cluster<Tiles>::fetch(step.blocks, [&](int i, int block, auto... multicast) {
      Corner corner = corner_of(tile, {tile.batch, block * kBlock});
      if (Tiles.routed() && p.operands.trimmed_heads > 0 && !of_proxies<Tiles>(step)) {
        const int trailing = step.flags >> kTrailingShift;
        corner = {trailing, (block + 1) * kBlock - trailing,
                  tile.batch * p.operands.trimmed_heads + tile.kv_head};
      }
      load_box<Panels>(tensor, channel, corner, to + i * kBlock * kRowBytes, done, multicast...);
    });
  }

  const P& p_;
  const GroupMemory& memory_;
  Sum sum_;
};

}  // namespace fovea::cuda::sm90

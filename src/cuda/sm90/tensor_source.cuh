// TMA loads of the caller's 16-bit tensors, which may be packed or lie in pages.
#pragma once

#include <numeric>

#include "cuda/attend/params.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/panels.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {

struct ExactOperands {
  /// Boxes of 64 channels by 64 tokens, at (channel, token, head, batch entry or page).
  CUtensorMap q, k, v, k_proxies, v_proxies;
  detail::KeyMap k_map, v_map;
  /// K and V are packed or paged. Their boxes then have `box_keys` tokens, and lie within a page.
  bool mapped;
  int box_keys;
  /// If positive, `k` and `v` are `trimming_map`s with this many heads.
  int trimmed_heads;
  Factor scale;
};

template <Tiling Tiles>
class TensorSource : public Panels<Tiles> {
  using Base = Panels<Tiles>;
  using Base::kKeys, Base::kPanels, Base::kValuePanels, Base::first_channel;
  static_assert(!Tiles.routed || Tiles.blocks == 1, "a step's flags must be one block's");

 public:
  using P = Params<ExactOperands>;
  using StepNotes = Notes<Tiles.blocks, Tiles.sharers()>;
  using KeyStep = Step<Tiles.blocks>;

  using Base::kPanelBytes;
  static constexpr int kOnesBytes = 0;
  /// The caller's K and V may lie in pages. V may hold anything at a dropped key, and zero times
  /// NaN is NaN. Routes lead to a copy with zeros there.
  static constexpr bool kInPlace = !Tiles.routed;

  using Placed = Tile;
  static FOVEA_INLINE Placed place(const P& /*p*/, const Tile& tile) { return tile; }

  static ExactOperands operands(const LoopInput& in) {
    const detail::Problem& problem = in.problem;
    const detail::Sequences& sequences = problem.sequences;
    const bool mapped = sequences.ragged();
    const detail::Shape kv = mapped && problem.kv.in_place ? sequences.pool : in.kv.shape;
    const detail::Shape proxies = with_tokens(kv, in.routing.proxies.keys.tokens);
    const bool paged = in.args.k_map.table != nullptr;
    const int box_keys = paged ? std::gcd(static_cast<int>(kv.tokens), kBlock) : kBlock;
    // Under a key mask, routes lead to a copy. VSA's partial tiles then load only their tokens.
    const bool trimmed = Tiles.routed && in.kv.keys.flags != nullptr && kv.tokens > 0;
    const auto map_of = [&](const View& view) {
      return trimmed ? trimming_map(view, kv) : tensor_map(view, kv, box_keys);
    };
    return {.q = tensor_map(in.args.q, stored_queries(problem)),
            .k = map_of(in.args.k),
            .v = map_of(in.args.v),
            .k_proxies = tensor_map(in.routing.k_means, proxies),
            .v_proxies = tensor_map(in.routing.v_means, proxies),
            .k_map = in.args.k_map,
            .v_map = in.args.v_map,
            .mapped = mapped,
            .box_keys = box_keys,
            .trimmed_heads = trimmed ? static_cast<int>(kv.heads) : 0,
            .scale = softmax_scale(problem, in.args)};
  }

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
    const CUtensorMap& k = of_proxies<Tiles.routed>(step) ? p.operands.k_proxies : p.operands.k;
    load_blocks<kPanels>(p, k, 0, tile, step, to, done);
  }

  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const KeyStep& step,
                                       std::uint8_t* to, Barrier& done) {
    const CUtensorMap& v = of_proxies<Tiles.routed>(step) ? p.operands.v_proxies : p.operands.v;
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

 private:
  static FOVEA_INLINE int own_key(const P& p) { return lane() * p.operands.box_keys; }
  static FOVEA_INLINE bool has_box(const P& p) { return p.operands.mapped && own_key(p) < kKeys; }

  /// Where a box lies in its tensor map, after the channel.
  using Corner = int3;
  static FOVEA_INLINE Corner corner_of(const Tile& tile, detail::KeyPlace box) {
    return {box.slot, tile.kv_head, box.page};
  }

  template <int Count>
  static FOVEA_INLINE void load_box(const CUtensorMap& tensor, int channel, Corner corner,
                                    std::uint8_t* to, Barrier& done, auto... multicast) {
#pragma unroll
    for (int panel = 0; panel < Count; ++panel) {
      copy_box(to + panel * kPanelBytes, tensor,
               {channel + panel * 64, corner.x, corner.y, corner.z}, done, multicast...);
    }
  }

  template <int Count>
  static FOVEA_INLINE void load_blocks(const P& p, const CUtensorMap& tensor, int channel,
                                       const Tile& tile, const KeyStep& step, std::uint8_t* to,
                                       Barrier& done) {
    if (kInPlace && p.operands.mapped) return;
    Cluster<Tiles>::fetch(step.blocks, [&](int i, int block, auto... multicast) {
      Corner corner = corner_of(tile, {tile.batch, block * kBlock});
      if (Tiles.routed && p.operands.trimmed_heads > 0 && !of_proxies<Tiles.routed>(step)) {
        const int trailing = step.flags >> kTrailingShift;
        corner = {trailing, (block + 1) * kBlock - trailing,
                  tile.batch * p.operands.trimmed_heads + tile.kv_head};
      }
      load_box<Count>(tensor, channel, corner, to + i * kBlock * kRowBytes, done, multicast...);
    });
  }
};

}  // namespace fovea::cuda::sm90

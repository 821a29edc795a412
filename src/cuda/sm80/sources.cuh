// Loads of a tile's operands: from the caller's 16-bit tensors, or from prepared 8-bit blocks.
#pragma once

#include "cuda/attend/prepared_blocks.cuh"
#include "cuda/sm80/copy.cuh"
#include "cuda/sm80/kernels.hpp"

namespace fovea::cuda::sm80 {

struct ExactOperands {
  View q, k, v, k_proxies, v_proxies;
  detail::KeyMap k_map, v_map;
  Factor scale;
};

template <Tiling Tiles>
class TensorSource {
  static constexpr int D = Tiles.head_dim, kBlocks = Tiles.blocks;

 public:
  using P = Params<ExactOperands>;
  using StepNotes = Notes<kBlocks>;

  static constexpr Tiling kTiling = Tiles;
  /// Channels that shared memory holds of each of Q, K and V.
  static constexpr int kChannels = std::min(D, kMaxSlice);
  static constexpr int kKeyBlockBytes = kBlock * kChannels * 2, kValueBlockBytes = kKeyBlockBytes;

  using Placed = Tile;
  static FOVEA_INLINE Placed place(const P& /*p*/, const Tile& tile) { return tile; }

  static ExactOperands operands(const LoopInput& in) {
    return {.q = in.args.q,
            .k = in.args.k,
            .v = in.args.v,
            .k_proxies = in.routing.k_means,
            .v_proxies = in.routing.v_means,
            .k_map = in.args.k_map,
            .v_map = in.args.v_map,
            .scale = softmax_scale(in.problem, in.args)};
  }

  static FOVEA_INLINE void load_queries(const P& p, const Tile& part, std::uint8_t* to,
                                        int channel = 0) {
    const View& q = p.operands.q;
    const std::int64_t offset = q.offset(part.batch, part.origin + part.first_row, part.head);
    if (const int heads = p.schedule.division.tile_heads; Tiles.gathers && heads > 1) {
      const auto query = [&](int row) { return row - row_shift(heads, row / kWarpRows); };
      const auto offset_of = [&](int row) {
        return offset + q.offset(0, query(row), row / kWarpRows % heads) + channel;
      };
      return gather_tokens<kChannels>(to, q, offset_of, p.store.head_dim - channel,
                                      [&](int row) { return query(row) < part.rows; });
    }
    copy_tokens<kChannels>(to, q, offset + channel, p.store.head_dim - channel,
                           [&](int row) { return row < part.rows; });
  }

  static FOVEA_INLINE void load_keys(const P& p, const Tile& tile, const Step<kBlocks>& step, int i,
                                     std::uint8_t* to, StepNotes& /*notes*/, int channel = 0) {
    const View& k = of_proxies<Tiles.routed>(step) ? p.operands.k_proxies : p.operands.k;
    load_block(p, k, p.operands.k_map, channel, tile, step, i, to,
               [](int /*key*/) { return true; });
  }

  /// The caller's V may hold anything at a dropped key, so that is not read.
  static FOVEA_INLINE void load_values(const P& p, const Tile& tile, const StepNotes& notes, int i,
                                       std::uint8_t* to) {
    const View& v = of_proxies<Tiles.routed>(notes.step) ? p.operands.v_proxies : p.operands.v;
    const bool drops = (notes.step.flags & kDrops) != 0;
    load_block(p, v, p.operands.v_map, D > kChannels ? tile.slice * kChannels : 0, tile, notes.step,
               i, to, [&](int key) { return !drops || notes.bias[i * kBlock + key] != -INFINITY; });
  }

 private:
  template <class Kept>
  static FOVEA_INLINE void load_block(const P& p, const View& view, const detail::KeyMap& map,
                                      int channel, const Tile& tile, const Step<kBlocks>& step,
                                      int i, std::uint8_t* to, Kept kept) {
    const int first = step.blocks[i] * kBlock;
    const int keys = (of_proxies<Tiles.routed>(step) ? p.walk.proxies.tokens : step.end) - first;
    const auto real = [&](int key) { return key < keys && kept(key); };
    const int channels = p.store.head_dim - channel;
    if (Tiles.routed || (map.table == nullptr && map.offsets.data == nullptr)) {
      const std::int64_t offset = view.offset(tile.batch, first, tile.kv_head) + channel;
      return copy_tokens<kChannels>(to, view, offset, channels, real);
    }
    const auto offset = [&](int key) {
      const detail::KeyPlace place = map.place(tile.batch, min(first + key, step.end - 1));
      return view.offset(place.page, place.slot, tile.kv_head) + channel;
    };
    if constexpr (Tiles.gathers) {
      gather_tokens<kChannels>(to, view, offset, channels, real);
    } else {
      static_assert(kPageRun % (kThreads / 8) == 0, "a pass of the copy lies in one page");
      const auto advance = [&](int key) { return offset(key) - offset(key - kThreads / 8); };
      copy_tokens<kChannels>(to, view, offset(0), advance, channels, real);
    }
  }
};

template <PvFormat Pv, Tiling Tiles>
struct BlockSource : PreparedBlocks<Pv, Tiles.head_dim, Tiles.blocks, Tiles.routed> {
  using Base = BlockSource::PreparedBlocks;
  using Base::kBlocks, Base::kKeyBlockBytes, Base::kValueBlockBytes;
  using P = Base::P;
  using StepNotes = Base::StepNotes;
  using Placed = Base::Placed;

  static constexpr Tiling kTiling = Tiles;

  static FOVEA_INLINE void load_queries(const P& p, const Tile& part, std::uint8_t* to) {
    copy_bytes<kKeyBlockBytes>(to, Base::queries(p, part, 0));
  }

  static FOVEA_INLINE void load_keys(const P& p, const Placed& tile, const Step<kBlocks>& step,
                                     int i, std::uint8_t* to, StepNotes& notes) {
    const QuantizedRows keys = Base::keys(p, tile, step, step.blocks[i]);
    copy_bytes<kKeyBlockBytes>(to, keys.blocks);
    copy_bytes<kBlock * sizeof(float)>(notes.scales + i * kBlock, keys.scales);
  }

  static FOVEA_INLINE void load_values(const P& p, const Placed& tile, const StepNotes& notes,
                                       int i, std::uint8_t* to) {
    copy_bytes<kValueBlockBytes>(to, Base::value_block(p, tile, notes.step, notes.step.blocks[i]));
  }
};

}  // namespace fovea::cuda::sm80

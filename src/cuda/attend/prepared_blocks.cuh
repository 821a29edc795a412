// Where the 8-bit blocks that prepare wrote lie, for any family's loads.
#pragma once

#include "cuda/attend/params.cuh"

namespace fovea::cuda {

struct QuantizedOperands {
  QuantizedRows q;
  const float* shifts;
  QuantizedKv kv, proxies;
  int kv_heads;
  Shelf shelf;
  /// How many of Q's blocks apart its batch entries and its heads lie.
  int q_batch_stride, q_head_stride;
  /// A thread's 16 keys of a block share a scale, which ByteWeights need.
  bool shared_scales;
};

template <PvFormat Pv, int D, int Blocks, bool Routed, int Sharers = 0>
struct PreparedBlocks {
  static constexpr int kBlocks = Blocks;
  static constexpr bool kRouted = Routed;
  static constexpr int kChannels = slice_channels(D), kSlices = D / kChannels;
  static constexpr int kKeyBlockBytes = kBlock * D, kValueBlockBytes = value_block_bytes(D, Pv);

  using P = Params<QuantizedOperands>;
  using KeyStep = Step<Blocks>;
  struct StepNotes : Notes<Blocks, Sharers> {
    alignas(16) float scales[Blocks * kBlock];
  };

  static QuantizedOperands operands(const LoopInput& in) {
    const detail::Shape q = quantized_queries(in.problem);
    const auto blocks = static_cast<int>(ceil_div<std::int64_t>(q.tokens, kBlock));
    return {
        .q = in.scratch.quantized,
        .shifts = in.scratch.shifts,
        .kv = in.kv.quantized,
        .proxies = in.routing.proxies.quantized,
        .kv_heads = static_cast<int>(in.problem.kv.heads),
        .shelf = in.kv.shelf,
        .q_batch_stride = in.problem.sequences.ragged() ? 1 : static_cast<int>(q.heads) * blocks,
        .q_head_stride = blocks,
        .shared_scales = has_shared_scales(in.problem.kv)};
  }

  /// The tile's `part`th block of queries.
  static FOVEA_INLINE const std::uint8_t* queries(const P& p, const Tile& tile, int part) {
    return p.operands.q.blocks + query_block(p, tile, part) * kBlock * D;
  }

  /// A tile, with the first blocks of its keys and of its values. Loads find them once for each.
  struct Placed : Tile {
    int first_keys, first_values;
  };

  static FOVEA_INLINE Placed place(const P& p, const Tile& tile) {
    const Shelf& shelf = p.operands.shelf;
    const bool shelved = !Routed && shelf.exists();
    const int head = shelved ? tile.kv_head : kv_head(p, tile);
    const int first = shelved ? shelf.firsts[tile.batch] / kBlock : 0;
    return {tile, head * shelf.blocks + first,
            (head * kSlices + (kSlices > 1 ? tile.slice : 0)) * shelf.blocks + first};
  }

  /// One of the step's blocks.
  static FOVEA_INLINE QuantizedRows keys(const P& p, const Placed& tile, const KeyStep& step,
                                         int block) {
    const QuantizedRows& k = source(p, step).k;
    const std::int64_t row = key_block(p, tile, tile.first_keys, step, block) * kBlock;
    return {.blocks = k.blocks + row * D, .scales = k.scales + row};
  }

  static FOVEA_INLINE const std::uint8_t* value_block(const P& p, const Placed& tile,
                                                      const KeyStep& step, int block) {
    return source(p, step).v +
           key_block(p, tile, tile.first_values, step, block) * kValueBlockBytes;
  }

  /// The index of the first channel of the tile's head, in the arrays with one entry for each.
  static FOVEA_INLINE std::int64_t first_channel(const P& p, const Tile& tile) {
    return std::int64_t{kv_head(p, tile)} * D;
  }

  static FOVEA_INLINE int kv_head(const P& p, const Tile& tile) {
    return tile.batch * p.operands.kv_heads + tile.kv_head;
  }

  static FOVEA_INLINE const QuantizedKv& source(const P& p, const KeyStep& step) {
    return of_proxies<Routed>(step) ? p.operands.proxies : p.operands.kv;
  }

  // A block past the last stands in as the last one: its keys are hidden, its rows not stored.
  static FOVEA_INLINE std::int64_t key_block(const P& p, const Tile& tile, int first,
                                             const KeyStep& step, int block) {
    if (!Routed) return first + min(block, p.operands.shelf.blocks - 1);
    const int blocks = of_proxies<Routed>(step) ? p.walk.proxies.blocks : p.walk.keys.blocks;
    return kv_head(p, tile) * blocks + min(block, blocks - 1);
  }
  static FOVEA_INLINE std::int64_t query_block(const P& p, const Tile& tile, int group) {
    const int first = tile.batch * p.operands.q_batch_stride + tile.head * p.operands.q_head_stride;
    const int last = ((Routed ? p.schedule.queries : tile.queries) - 1) / kBlock;
    return first + (Routed ? 0 : tile.origin / kBlock) + min(tile.first_row / kBlock + group, last);
  }
};

}  // namespace fovea::cuda

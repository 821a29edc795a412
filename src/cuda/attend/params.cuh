// What an attention loop of any family is launched with.
#pragma once

#include "cuda/attend/key_walk.cuh"
#include "cuda/attend/modifiers.cuh"
#include "cuda/finish/store.cuh"
#include "cuda/loop.hpp"

namespace fovea::cuda {

/// Deals the tiles out to the thread blocks, in as many rounds as it takes.
struct Schedule {
  int queries, heads, heads_per_kv;
  int tile_rows, row_tiles, slices;
  int tiles;

  /// This thread block's tile in a round. Odd rounds are dealt backwards, which evens out the
  /// lengths of causal tiles.
  [[nodiscard]] static FOVEA_INLINE int tile_number(int round) {
    const unsigned seat = round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    return static_cast<int>(round * gridDim.x + seat);
  }

  [[nodiscard]] FOVEA_INLINE bool has_tile(int round) const { return tile_number(round) < tiles; }

  /// A head's tiles are neighbours, so that they share its keys in L2; the last rows come first.
  [[nodiscard]] FOVEA_INLINE Tile tile(int round) const {
    const unsigned number = tile_number(round);
    const int first_row = (row_tiles - 1 - static_cast<int>(number % row_tiles)) * tile_rows;
    const unsigned sliced_head = number / row_tiles;
    const unsigned flat_head = sliced_head / slices;
    const unsigned head = flat_head % heads;
    return {.batch = static_cast<int>(flat_head / heads),
            .head = static_cast<int>(head),
            .kv_head = static_cast<int>(head / heads_per_kv),
            .first_row = first_row,
            .rows = min(tile_rows, queries - first_row),
            .slice = static_cast<int>(sliced_head % slices)};
  }
};

struct QuantizedOperands {
  QuantizedRows q;
  const float* shifts;
  QuantizedKv kv, proxies;
  int kv_heads;
  /// Steps after which the FP8 product's accumulator is emptied into fp32 totals: a power of two.
  int window;
  /// A thread's 16 keys of a block share a scale, which ByteWeights need.
  bool shared_scales;
};

template <class Operands>
struct Params {
  Operands operands;
  Schedule schedule;
  WalkParams walk;
  ModifierParams modifier;
  StoreParams store;
};

inline QuantizedOperands quantized_operands(const Call& call) {
  const KvFormat& format = call.problem.kv;
  return {.q = call.scratch.quantized,
          .shifts = call.scratch.shifts,
          .kv = call.kv.quantized,
          .proxies = call.routing.proxies.quantized,
          .kv_heads = static_cast<int>(format.heads),
          // The accumulator loses in proportion to its size, which V's mean makes far larger.
          .window = format.smooth_v ? 16 : 4,
          .shared_scales = has_shared_scales(format)};
}

inline StoreParams store_params(const Call& call) {
  const std::int64_t head_dim = call.problem.q.head_dim;
  const Gates& gates = call.routing.gates;
  return {.result = call.args.result,
          .head_dim = static_cast<int>(head_dim),
          .vectorized = is_vectorized(call.args.result.out, head_dim, 8),
          .order = call.kv.keys.order,
          .gates = {.gates = gates,
                    .vectorized = is_vectorized(gates.coarse_gate, head_dim, 8) &&
                                  is_vectorized(gates.fine_gate, head_dim, 8)}};
}

template <class Operands>
Params<Operands> loop_params(const Call& call, const Operands& operands, int tile_rows,
                             int slices) {
  const detail::Shape& q = call.problem.q;
  const int heads = static_cast<int>(q.heads);
  const int queries = static_cast<int>(q.tokens);
  const int row_tiles = ceil_div(queries, tile_rows);
  const int tiles = static_cast<int>(q.batch * q.heads) * slices * row_tiles;
  return {.operands = operands,
          .schedule = {.queries = queries,
                       .heads = heads,
                       .heads_per_kv = static_cast<int>(q.heads / call.problem.kv.heads),
                       .tile_rows = tile_rows,
                       .row_tiles = row_tiles,
                       .slices = slices,
                       .tiles = tiles},
          .walk = {.keys = call.kv.keys,
                   .queries = queries,
                   .heads = heads,
                   .causal = call.problem.causal,
                   .routes = call.routing.routes,
                   .proxies = call.routing.proxies.keys,
                   .proxy_span = call.routing.proxies.span},
          .modifier = {.keys = call.kv.keys,
                       .mask = call.args.dense_mask,
                       .skip_factor = call.problem.sparse.skip_factor,
                       .visited = call.visited,
                       .heads = heads,
                       .query_blocks = ceil_div(queries, kBlock)},
          .store = store_params(call)};
}

template <class P>
void launch_loop_kernel(void (*kernel)(P), int blocks, int threads, int shared_bytes,
                        cudaStream_t stream, const P& params) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  launch(kernel, blocks, threads, shared_bytes, stream, params);
}

}  // namespace fovea::cuda

// Adds up the sums that the loop left in memory, and writes their gradients.
#include "cuda/backward/stages.hpp"
#include "cuda/backward/store.cuh"
#include "cuda/prepare/source.cuh"

namespace fovea::cuda::backward {
namespace {

/// A thread block has one gradient of one block of a split tile.
template <class T, int D>
__global__ void __launch_bounds__(kBlockThreads)
    finish_kernel(const __grid_constant__ Sweep sweep) {
  const Side side = resident_side(sweep.yield);
  const Shares& shares = sweep.shares;
  const int gradients = gradients_of(side);
  const int pieces = sweep.tile_blocks * gradients;
  const int split_tile = static_cast<int>(blockIdx.x / pieces);
  const int piece = static_cast<int>(blockIdx.x % pieces);
  const Resident tile(sweep, side, shares.whole_tiles + split_tile);
  if (!tile.has_tokens(sweep, side)) return;
  // The sums of dQ lie as their sheet does, which is not the order of the tiles.
  const std::int64_t first = sweep.query_sums != nullptr && side == kQueries
                                 ? sweep.resident.index(tile.head, tile.block)
                                 : std::int64_t{split_tile} * shares.parts * pieces;
  float values[D / 2] = {};
#pragma unroll 1
  for (int part = 0; part < shares.parts; ++part) {
    add_quads<D>(values, warp_quads<D>(shares.sums, first + part * pieces + piece));
  }
  store_gradient<T>(sweep, side, tile, piece / gradients, piece % gradients, values);
}

}  // namespace

void finish(const Sweep& sweep, const KvFormat& format, cudaStream_t stream) {
  const int pieces = sweep.tile_blocks * gradients_of(resident_side(sweep.yield));
  with_sparse_type_and_head_dim(format, [&]<class T, int D>() {
    launch(finish_kernel<T, D>, std::int64_t{sweep.shares.split_tiles} * pieces, kBlockThreads, 0,
           stream, sweep);
  });
}

}  // namespace fovea::cuda::backward

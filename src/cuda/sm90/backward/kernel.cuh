// The Hopper backward loop, for either side and every walk.
//
// Each computing warpgroup owns a block of one side, and sums its gradients in registers while the
// other side streams past. A step finds the scores and the gradient of the weights, and from them
// the gradient of the scores. Some product is in flight behind each piece of that arithmetic.
#pragma once

#include "cuda/sm90/backward/loader.cuh"
#include "cuda/sm90/backward/query_sums.cuh"
#include "cuda/sm90/backward/weights.cuh"

namespace fovea::cuda::sm90::backward {

/// What a step needs first.
struct Arrival {
  int kind;
  ColumnTerms offsets;
};

template <Tiling Tiles>
FOVEA_INLINE Arrival await_step(SharedMemory<Tiles>& shared, const Cursor<Tiles.stages()>& at) {
  shared.slots[at.stage].full.wait(at.lap);
  return {uniform(shared.notes[at.stage].kind), {shared.terms[at.stage], &Terms::offsets}};
}

/// Sums the gradients of a warpgroup's block: dQ, or dK and dV.
template <class T, Tiling Tiles, int Gradients, int N>
FOVEA_INLINE void sum_gradients(float (&sums)[Gradients][N], const Weigher<T, Tiles>& weigher,
                                SharedMemory<Tiles>& shared, int warp) {
  constexpr int D = Tiles.head_dim;
  // A step's last product runs on into the next step. Along routes the ring is too short for that,
  // and the multiprocessor's other thread block fills the gap.
  constexpr bool kRunsOn = !Tiles.routed;
  const Operands<D> own(shared.tile[warp / kGroupWarps]);
  QuerySums<T, Tiles> query_sums(shared, warp);
  for (auto& each : sums) pin(each);
  shared.tile_full.wait(0);

  Cursor<Tiles.stages()> at;
  Arrival arrival = await_step(shared, at);
#pragma unroll 1
  for (int last_stage = -1; arrival.kind != Note::kEnd;) {
    const Operands<D> step(shared.stream[at.stage]);
    Scores weights;
    Scores d_scores;
    start_scores<T>(weights, own, step, 0);
    if constexpr (kRunsOn) {
      await_wgmma<1>(sums[0]);
      shared.slots[max(last_stage, 0)].empty.arrive_as_warp(last_stage >= 0);
    }
    start_scores<T>(d_scores, own, step, 1);

    await_wgmma<1>(weights);
    weigher.weigh(weights, arrival.offsets, arrival.kind == Note::kCut, shared.notes[at.stage]);
    if constexpr (Tiles.side() == kKeys) {
      Packed packed_weights;
      pack<T>(packed_weights, weights);
      const ColumnTerms deltas(shared.terms[at.stage], &Terms::deltas);
      __syncwarp();  // It keeps those loads ahead of the product.
      start_sums<T>(sums[1], packed_weights, step, 1);
      await_wgmma<1>(d_scores);
      weigher.chain(d_scores, packed_weights, deltas);
    } else {
      await_wgmma(d_scores);
      weigher.chain(d_scores, weights);
    }

    Packed packed_d_scores;
    pack<T>(packed_d_scores, d_scores);
    typename QuerySums<T, Tiles>::Half half;
    if constexpr (Tiles.both()) query_sums.start(half);
    start_sums<T>(sums[0], packed_d_scores, step, 0);
    if constexpr (Tiles.both()) query_sums.publish(packed_d_scores);
    if constexpr (!kRunsOn) {
      await_wgmma(sums[0]);
      shared.slots[at.stage].empty.arrive_as_warp();
    }
    last_stage = at.stage;
    at.advance();
    arrival = await_step(shared, at);
    if constexpr (Tiles.both()) {
      await_wgmma<1>(half);
      query_sums.hand_over(half);
    }
  }
  for (auto& each : sums) await_wgmma(each);
  if constexpr (Tiles.both()) query_sums.finish();
}

template <class T, Tiling Tiles>
FOVEA_INLINE void compute(const Sweep& sweep, SharedMemory<Tiles>& shared, const Resident& tile,
                          int warp) {
  constexpr int D = Tiles.head_dim, kGradients = gradients_of(Tiles.side());
  const int group = warp / kGroupWarps;
  const Weigher<T, Tiles> weigher(sweep, tile, sweep.resident.index(tile.head, tile.block + group));
  float sums[kGradients][D / 2] = {};
  sum_gradients(sums, weigher, shared, warp);

  const int part = static_cast<int>(blockIdx.x) - sweep.shares.whole_tiles;
#pragma unroll
  for (int which = 0; which < kGradients; ++which) {
    if (!Tiles.routed && part >= 0) {
      const int piece = (part * Tiles.groups() + group) * kGradients + which;
      write_quads<D>(warp_quads<D>(sweep.shares.sums, piece), sums[which]);
    } else {
      store_gradient<T>(sweep, Tiles.side(), tile, group, which, sums[which]);
    }
  }
}

template <class T, int D, Yield Y, bool Routed>
__global__ void __launch_bounds__(Tiling{D, Y, Routed}.threads(), Routed ? 2 : 1)
    backward_kernel(const __grid_constant__ Sweep sweep) {
  constexpr Tiling kTiling{D, Y, Routed};
  // A multiprocessor has 512 registers for one thread of each of its warpgroups.
  constexpr int kLoadingRegisters = Routed ? 32 : 24;
  constexpr int kComputingRegisters = Routed ? 224 : 240;
  // Of its 228 KiB of shared memory, the system takes one for each thread block.
  static_assert((sizeof(SharedMemory<kTiling>) + 1024) * (Routed ? 2 : 1) <= 228 * 1024);

  const Share share(sweep.shares);
  const Resident tile(sweep, kTiling.side(), share.tile);
  if (!tile.has_tokens(sweep, kTiling.side())) return;

  extern __shared__ __align__(1024) std::uint8_t memory[];
  // The compiler would otherwise work this address out anew in every step.
  const int address = uniform(static_cast<int>(shared_address(memory)));
  auto& shared = *static_cast<SharedMemory<kTiling>*>(__cvta_shared_to_generic(address));
  if (threadIdx.x == 0) shared.init();
  __syncthreads();

  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarp);
  if (warp < kTiling.groups() * kGroupWarps) {
    raise_registers_to<kComputingRegisters>();
    compute<T, kTiling>(sweep, shared, tile, warp);
  } else {
    lower_registers_to<kLoadingRegisters>();
    const int role = warp % kGroupWarps;
    if constexpr (kTiling.both()) {
      if (role >= kGroupWarps - kTileBlocks) {
        return carry_sums(sweep, shared, tile, share, role - (kGroupWarps - kTileBlocks));
      }
    }
    if (role == 0 && elected()) Loader<kTiling>(sweep, shared).run(tile, share);
  }
}

}  // namespace fovea::cuda::sm90::backward

// dQ beside dK and dV. It sums over both warpgroups' keys, so they trade the gradients of their
// scores through shared memory, and each takes half of the channels. They do so a step late, and
// therefore seldom wait for each other.
//
// A computing warpgroup only stores. Its courier, a warp of the loading warpgroup, waits for those
// stores to land, passes the word on, and adds the half of dQ to the sums in memory.
#pragma once

#include "cuda/backward/walk.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/backward/products.cuh"

namespace fovea::cuda::sm90::backward {

/// The named barriers between a warpgroup and its courier.
struct Handover {
  static constexpr int kThreads = kGroupThreads + kWarp;

  int group;

  FOVEA_INLINE void await_room() const { sync_named<kThreads>(1 + group); }
  FOVEA_INLINE void give_room() const { arrive_named<kThreads>(1 + group); }
  FOVEA_INLINE void await_stores() const { sync_named<kThreads>(1 + kTileBlocks + group); }
  FOVEA_INLINE void give_stores() const { arrive_named<kThreads>(1 + kTileBlocks + group); }
};

template <class T, Tiling Tiles>
class QuerySums {
  static constexpr int D = Tiles.head_dim;
  using Op = Pick<D / 128,
                  ForType<T, gmma::MMA_64x32x16_F32BF16BF16_SS<kMN, kMN>,
                          gmma::MMA_64x32x16_F32F16F16_SS<kMN, kMN>>,
                  ForType<T, gmma::MMA_64x64x16_F32BF16BF16_SS<kMN, kMN>,
                          gmma::MMA_64x64x16_F32F16F16_SS<kMN, kMN>>>;

 public:
  using Half = float[D / 4];

  FOVEA_INLINE QuerySums(SharedMemory<Tiles>& shared, int warp)
      : shared_(shared), warp_(warp), handover_{warp / kGroupWarps} {}

  /// Starts the last step's product. Before the first step its result is junk.
  FOVEA_INLINE void start(Half& half) const {
    shared_.d_scores_full.wait(parity_ ^ 1);
    const auto d_scores = Descriptor::swizzled(shared_.d_scores.at[parity_ ^ 1], 0);
    const Operands<D> keys(shared_.tile[0] + unit_offset(D, 0, 0, handover_.group * D / 16));
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < kTileTokens / 16; ++i) {
        wgmma<Op>(half, i > 0, d_scores.at(i * 16 * kRowBytes), keys.tokens(0, i));
      }
    });
  }

  /// Both warpgroups handed the last step over after their products of the step before, so that
  /// step's buffer is free.
  FOVEA_INLINE void publish(const Packed& d_scores) {
    const int row = warp_ * 16 + lane() % 16;
    const unsigned address = shared_address(shared_.d_scores.at[parity_]) + row * kRowBytes +
                             (lane() / 16 ^ row % 8) * 16;
#pragma unroll
    for (int i = 0; i < kBlock / 16; ++i) Matrices::store(address ^ i * 32, d_scores + 4 * i);
    parity_ ^= 1;
  }

  /// Once the product is done.
  FOVEA_INLINE void hand_over(const Half& half) const {
    handover_.await_room();
    write_quads<D>(shared_.d_queries.at[warp_], half);
    handover_.give_stores();
  }

  /// The last step's product.
  FOVEA_INLINE void finish() const {
    Half half;
    start(half);
    await_wgmma(half);
    hand_over(half);
  }

 private:
  SharedMemory<Tiles>& shared_;
  int warp_;
  Handover handover_;
  unsigned parity_ = 0;
};

/// The courier of warpgroup `group`. It makes its own walk, which tells it where each sum goes.
template <Tiling Tiles>
FOVEA_INLINE void carry_sums(const Sweep& sweep, SharedMemory<Tiles>& shared, const Resident& tile,
                             const Share& share, int group) {
  constexpr int kHalfFloats = kBlock * Tiles.head_dim / 2;
  const Handover handover{group};
  int last = -1;
  const auto carry = [&](int /*block*/, int index) {
    handover.give_room();
    handover.await_stores();
    if (elected()) {
      fence_async();
      shared.d_scores_full.arrive();
      if (last >= 0) {
        add_bulk(sweep.query_sums + (std::int64_t{last} * 2 + group) * kHalfFloats,
                 shared.d_queries.at[group * kGroupWarps], kHalfFloats * sizeof(float));
        await_bulk_reads();
      }
    }
    __syncwarp();
    last = index;
  };
  Walk(sweep, kKeys, tile).along_range(share, carry);
  carry(0, 0);
}

}  // namespace fovea::cuda::sm90::backward

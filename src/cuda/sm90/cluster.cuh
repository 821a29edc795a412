// Two thread blocks that walk the same keys may run as a cluster. Each fetches one of a step's two
// blocks and multicasts it to both, which halves their reads of the L2 cache.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {

template <Tiling Tiles>
class Cluster {
 public:
  [[nodiscard]] static FOVEA_INLINE bool exists() {
    return Tiles.clusters && ptx::get_sreg_cluster_nctarank() > 1;
  }

  /// Arrives on the other thread block's `barrier`, and waits for it to arrive on this one.
  static FOVEA_INLINE void meet(Barrier& barrier, unsigned parity) {
    barrier.arrive_in(rank() ^ 1);
    barrier.wait(parity);
  }

  /// Calls `copy(i, blocks[i], multicast...)` for each of a step's blocks that are ours to fetch.
  template <int Blocks, class Copy>
  static FOVEA_INLINE void fetch(const int (&blocks)[Blocks], Copy copy) {
    static_assert(!Tiles.clusters || Blocks == 2);
    if constexpr (Tiles.clusters) {
      if (exists()) return copy(rank(), rank() == 0 ? blocks[0] : blocks[1], std::uint16_t{0b11});
    }
#pragma unroll
    for (int i = 0; i < Blocks; ++i) copy(i, blocks[i]);
  }

 private:
  static FOVEA_INLINE int rank() { return static_cast<int>(ptx::get_sreg_cluster_ctarank()); }
};

}  // namespace fovea::cuda::sm90

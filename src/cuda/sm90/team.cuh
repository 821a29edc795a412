// Two thread blocks that walk the same keys may run as a team, a cluster in CUDA's words. Each
// fetches one of a step's two blocks for both, which halves their reads of the L2 cache.
#pragma once

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {

template <Tiling Tiles>
class Team {
 public:
  [[nodiscard]] static FOVEA_INLINE bool exists() {
    return Tiles.can_team() && ptx::get_sreg_cluster_nctarank() > 1;
  }

  /// Waits for every thread of the team that has not exited.
  static FOVEA_INLINE void sync() {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }

  /// Arrives on the other member's `barrier`, and waits for that member to arrive on this one.
  static FOVEA_INLINE void meet(Barrier& barrier, unsigned parity) {
    asm volatile(
        "{.reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [other];}" ::"r"(
            static_cast<unsigned>(__cvta_generic_to_shared(&barrier))),
        "r"(rank() ^ 1)
        : "memory");
    barrier.wait(parity);
  }

  /// Calls `copy(i, blocks[i], members...)` for each of a step's blocks that this member fetches.
  /// `members` is for the copies of `Barrier`.
  template <int Blocks, class Copy>
  static FOVEA_INLINE void fetch(const int (&blocks)[Blocks], Copy copy) {
    static_assert(!Tiles.can_team() || Blocks == 2);
    if constexpr (Tiles.can_team()) {
      if (exists()) return copy(rank(), rank() == 0 ? blocks[0] : blocks[1], std::uint16_t{0b11});
    }
#pragma unroll
    for (int i = 0; i < Blocks; ++i) copy(i, blocks[i]);
  }

 private:
  static FOVEA_INLINE int rank() { return static_cast<int>(ptx::get_sreg_cluster_ctarank()); }
};

}  // namespace fovea::cuda::sm90

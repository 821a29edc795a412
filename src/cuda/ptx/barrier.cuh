// Hopper's ways to wait: mbarriers in shared memory, named barriers, and the cluster's barrier.
#pragma once

#include <cuda/ptx>

#include "cuda/device.cuh"

namespace fovea::cuda {

namespace ptx = ::cuda::ptx;

/// True in one lane of a converged warp.
FOVEA_INLINE bool elected() {
  unsigned chosen = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

/// An mbarrier. A phase ends once it has all its arrivals, and all the bytes that they announced.
struct Barrier {
  std::uint64_t state;

  FOVEA_INLINE void init(int arrivals) { ptx::mbarrier_init(&state, arrivals); }

  /// Waits until the phase of this parity has ended. On a new barrier, parity 1 has.
  FOVEA_INLINE void wait(unsigned parity) {
    while (!ptx::mbarrier_try_wait_parity(&state, parity)) {
    }
  }

  FOVEA_INLINE void arrive() { ptx::mbarrier_arrive(&state); }

  /// One arrival for the whole warp, after all that its lanes did before.
  FOVEA_INLINE void arrive_as_warp(bool wanted = true) {
    __syncwarp();
    if (elected() && wanted) arrive();
  }

  /// Arrives, and keeps the phase open until copies of this many bytes have landed.
  FOVEA_INLINE void arrive_expecting(unsigned bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state,
                                   bytes);
  }

  /// Arrives on this barrier's twin in another thread block of the cluster.
  FOVEA_INLINE void arrive_in(int rank) {
    asm volatile(
        "{.reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [other];}" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }
};

// Named barrier `id` opens when `Threads` threads have come, whether they wait or only arrive.
template <int Threads>
FOVEA_INLINE void sync_named(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}
template <int Threads>
FOVEA_INLINE void arrive_named(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

/// Waits for every thread of the cluster that has not exited.
FOVEA_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// The stream's next launch may start once every thread block has said this, if it asks to.
FOVEA_INLINE void admit_next_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

/// In a launch that asked to start early, waits for the end of the one before.
FOVEA_INLINE void await_previous_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Orders this thread's ordinary shared-memory accesses before those of TMA and wgmma.
FOVEA_INLINE void fence_async() { ptx::fence_proxy_async(ptx::space_shared); }

}  // namespace fovea::cuda

// Barriers in shared memory, the asynchronous copies that complete on them, and rings of buffers.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "cuda/device.cuh"

namespace fovea::cuda::sm90 {

namespace ptx = ::cuda::ptx;

/// True in one lane of a converged warp.
FOVEA_INLINE bool elected() {
  unsigned chosen = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

class Barrier {
 public:
  FOVEA_INLINE void init(int arrivals) { ptx::mbarrier_init(&state_, arrivals); }

  /// Waits until the phase of this parity has ended. On a new barrier, parity 1 has.
  FOVEA_INLINE void wait(unsigned parity) {
    while (!ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

  FOVEA_INLINE void arrive() { ptx::mbarrier_arrive(&state_); }

  /// One arrival for the whole warp, after all that its lanes did before.
  FOVEA_INLINE void arrive_as_warp(bool wanted = true) {
    __syncwarp();
    if (elected() && wanted) arrive();
  }

  /// Arrives, and keeps the phase open until copies of this many bytes have landed.
  FOVEA_INLINE void arrive_expecting(unsigned bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_,
                                   bytes);
  }

  /// With a mask of a team's `members`, a copy lands in each of them, on its own barrier.
  FOVEA_INLINE void copy(void* to, const void* from, unsigned bytes, auto... members) {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, &state_, members...);
  }

  FOVEA_INLINE void copy_box(void* to, const CUtensorMap& map, const std::int32_t (&corner)[4],
                             auto... members) {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, corner, &state_,
                              members...);
  }

 private:
  std::uint64_t state_;
};

/// Guards one buffer. The loader waits on `empty` and fills it; the readers wait on `full`, and
/// each of their warps then arrives on `empty`.
struct Slot {
  Barrier full, empty;

  FOVEA_INLINE void init(int reading_warps) {
    full.init(1);
    empty.init(reading_warps);
  }
};

/// A position in a ring of buffers, and the parity of the laps made.
template <int Stages>
struct Cursor {
  int stage = 0;
  unsigned lap = 0;

  FOVEA_INLINE void advance() {
    if (++stage == Stages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

/// Orders this thread's ordinary shared-memory accesses before those of TMA and wgmma.
FOVEA_INLINE void fence_async() { ptx::fence_proxy_async(ptx::space_shared); }

}  // namespace fovea::cuda::sm90

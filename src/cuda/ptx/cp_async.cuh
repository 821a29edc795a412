// Ampere's asynchronous copies into shared memory, 16 bytes to a thread.
#pragma once

#include "cuda/device.cuh"

namespace fovea::cuda {

/// Copies 16 bytes, or writes zeros and reads nothing. The offsets are part of the instruction, or
/// each sum would be worked out before the loop, and hold registers throughout.
template <int ToOffset, int FromOffset>
FOVEA_INLINE void copy_unit(unsigned to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0 + %3], [%1 + %4], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0), "n"(ToOffset), "n"(FromOffset));
}

/// Waits until every thread's copies have landed.
FOVEA_INLINE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

}  // namespace fovea::cuda

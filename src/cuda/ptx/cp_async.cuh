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

/// The same for 8 bytes.
template <int ToOffset, int FromOffset>
FOVEA_INLINE void copy_half_unit(unsigned to, const void* from, bool real) {
  asm volatile("cp.async.ca.shared.global [%0 + %3], [%1 + %4], 8, %2;" ::"r"(to), "l"(from),
               "r"(real ? 8 : 0), "n"(ToOffset), "n"(FromOffset));
}

/// Waits until this thread's copies have landed.
FOVEA_INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Makes a group of this thread's copies since the last.
FOVEA_INLINE void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's `Later` latest groups.
template <int Later>
FOVEA_INLINE void await_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Later) : "memory");
}

}  // namespace fovea::cuda

// TMA copies into shared memory, which count their bytes off on the barrier `done`. Given a
// `multicast` mask of ranks, a copy lands in each of those thread blocks, on its own barrier.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace fovea::cuda {

FOVEA_INLINE void copy_bulk(void* to, const void* from, unsigned bytes, Barrier& done,
                            auto... multicast) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, &done.state,
                     multicast...);
}

FOVEA_INLINE void copy_box(void* to, const CUtensorMap& map, const std::int32_t (&corner)[4],
                           Barrier& done, auto... multicast) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, corner, &done.state,
                            multicast...);
}

/// The other way: starts to add floats in shared memory to those in global memory, atomically.
FOVEA_INLINE void add_bulk(float* to, const void* from, unsigned bytes) {
  ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, to,
                            static_cast<const float*>(from), bytes);
  ptx::cp_async_bulk_commit_group();
}

/// Waits until this thread's additions have read their shared memory.
FOVEA_INLINE void await_bulk_reads() { ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{}); }

}  // namespace fovea::cuda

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

}  // namespace fovea::cuda

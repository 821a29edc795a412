// A ring of buffers in shared memory, between a loading thread and the computing warps.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace fovea::cuda::sm90 {

/// Guards one buffer. The loader waits on `empty` and fills it; the readers wait on `full`, and
/// each of their warps then arrives on `empty`.
struct Slot {
  Barrier full, empty;

  FOVEA_INLINE void init(int readers, int writers = 1) {
    full.init(writers);
    empty.init(readers);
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

}  // namespace fovea::cuda::sm90

// Compiles and launches the backward kernels.
#include "cuda/prepare/source.cuh"
#include "cuda/sm90/backward/kernel.cuh"
#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {
namespace {

template <class T, backward::Tiling Tiles>
void launch_sweep(const backward::Sweep& sweep, Stream stream) {
  constexpr int kBytes = sizeof(backward::SharedMemory<Tiles>);
  const auto kernel = backward::backward_kernel<T, Tiles.head_dim, Tiles.yield, Tiles.routed>;
  reserve_shared_memory(reinterpret_cast<const void*>(kernel), kBytes);
  launch(kernel, sweep.shares.thread_blocks(), Tiles.threads(), kBytes,
         static_cast<cudaStream_t>(stream.handle), sweep);
}

}  // namespace

void sweep(const cuda::backward::Sweep& sweep, const KvFormat& format, Stream stream) {
  using backward::Tiling, backward::Yield;
  with_sparse_type_and_head_dim(format, [&]<class T, int D>() {
    const auto along_either = [&]<Yield Y>() {
      if (sweep.meetings.bits != nullptr) return launch_sweep<T, Tiling{D, Y, true}>(sweep, stream);
      launch_sweep<T, Tiling{D, Y, false}>(sweep, stream);
    };
    switch (sweep.yield) {
      case Yield::kQueries:
        return along_either.template operator()<Yield::kQueries>();
      case Yield::kKeys:
        return along_either.template operator()<Yield::kKeys>();
      case Yield::kBoth:
        return launch_sweep<T, Tiling{D, Yield::kBoth, false}>(sweep, stream);
    }
  });
}

}  // namespace fovea::cuda::sm90

// A family of attention loops, as the engine sees it.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/routed.hpp"

namespace fovea::cuda {

/// An attend stage whose operands are all in the form that the kernel reads.
struct Call {
  const detail::Problem& problem;
  /// With the aligned copies, where any were made, in place of the caller's tensors.
  const detail::AttendArgs& args;
  const PreparedKv& kv;
  const Scratch& scratch;
  int multiprocessors;
  cudaStream_t stream;
  Routing routing{};
  /// Skip-softmax marks the blocks that it visits here, if not null.
  std::uint8_t* visited = nullptr;
};

struct Family {
  Backend backend;
  /// Whether the exact kernel can read this tensor where it lies.
  bool (*reads_in_place)(const detail::View& view, const detail::Shape& shape);
  void (*attend)(const Call& call);
};

namespace sm90 {
Family family();
}
namespace sm80 {
Family family();
}

/// Whether each thread's keys of a block have one scale.
inline bool has_shared_scales(const KvFormat& format) { return format.k_block == 16; }

/// The name of a family's kernel for a problem, and why it is the one.
detail::KernelChoice describe(Backend backend, const detail::Problem& problem);

}  // namespace fovea::cuda

// The Hopper kernels, as the engine sees them.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "cuda/routed.hpp"

namespace fovea::cuda::sm90 {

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

/// Whether TMA can read this tensor where it lies.
bool tma_can_read(const detail::View& view, const detail::Shape& shape);

/// The name of the kernel for a problem, and why it is the one.
detail::KernelChoice describe(const detail::Problem& problem);

void attend(const Call& call);

}  // namespace fovea::cuda::sm90

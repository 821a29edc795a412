// The stages of a call that follows routes: VSA, SOL, or the caller's pattern.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/loop.hpp"

namespace fovea::cuda {

/// The caller's tensors, and the stream to run on.
struct RoutedCall {
  const detail::PrepareArgs& keys;
  const detail::AttendArgs& args;
  const detail::SparseArgs& sparse;
  const Family& family;
  int multiprocessors;
  cudaStream_t stream;
};

void attend_routed(const detail::Problem& problem, const RoutedCall& call);

}  // namespace fovea::cuda

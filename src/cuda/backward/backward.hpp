// The backward pass on a GPU: which stages run, in which order.
#pragma once

#include <cuda_runtime_api.h>

#include "core/backward.hpp"
#include "cuda/family.hpp"

namespace fovea::cuda::backward {

/// Throws NotImplementedError if the family has no backward loop.
detail::KernelChoice choose(const detail::Problem& problem, const Family& family,
                            int multiprocessors);

void run(const detail::Task& task, const detail::BackwardArgs& args, const Family& family,
         int multiprocessors, cudaStream_t stream);

}  // namespace fovea::cuda::backward

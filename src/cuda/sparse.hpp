// The stages of a call that follows routes. They serve any router, by the needs in its `Sparsity`.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/loop.hpp"

namespace fovea::cuda::routed {

/// The workspace as a family's loop needs it. With null buffers, only for its sizes.
RoutedWorkspace loop_workspace(const detail::Problem& problem, const Family& family, void* prepared,
                               void* scratch);

void prepare(const detail::Task& task, cudaStream_t stream);
void route(const detail::Task& task, cudaStream_t stream);
void attend(const detail::Task& task, const Family& family, int multiprocessors,
            cudaStream_t stream);
void pool(const detail::Task& task, cudaStream_t stream);
/// It serves a voted walk too.
void order(const detail::Task& task, cudaStream_t stream);

}  // namespace fovea::cuda::routed

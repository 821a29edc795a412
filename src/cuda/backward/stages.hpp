// The stages around the backward loop, which any GPU family can use. Each queues kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "core/backward.hpp"
#include "cuda/backward/workspace.hpp"

namespace fovea::cuda::backward {

/// Fills `work.entries`, after `route_keys`, and the packed gradients' rows that are in no entry.
void find_entries(const Workspace& work, const detail::Task& task, const detail::BackwardArgs& args,
                  cudaStream_t stream);

/// Fills `work.slots.lengths`, after its tokens.
void count_slots(const Workspace& work, cudaStream_t stream);

/// Writes both sheets and the gates' gradients, and clears the sums of dQ. `coarse` may be absent.
void prepare(const Workspace& work, const detail::Task& task, const detail::BackwardArgs& args,
             const detail::View& coarse, cudaStream_t stream);

/// Writes the means of Q, K and V over each tile, and `to.d_out`.
void pool_tiles(const Slots& slots, const detail::Task& task, const detail::BackwardArgs& args,
                const CoarseWorkspace& to, cudaStream_t stream);

/// Ranks each side's blocks, and gives the keys their view of the routes.
std::array<Meetings, 2> find_meetings(const Workspace& work, const detail::BackwardArgs& args,
                                      cudaStream_t stream);

/// Writes the gradients of a sweep's split tiles.
void finish(const Sweep& sweep, const KvFormat& format, cudaStream_t stream);

}  // namespace fovea::cuda::backward

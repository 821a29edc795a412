// The backward pass of a gated coarse term: dense attention among the means of the blocks.
#pragma once

#include "cpu/attend/loop.hpp"
#include "cpu/backward/loop.hpp"

namespace fovea::cpu {

/// What one thread needs for it.
std::size_t coarse_scratch_bytes(const detail::Problem& problem);

/// For one key head of a batch entry and all its query heads: adds the coarse term's part to the
/// sums, and writes the gate's gradient.
void differentiate_coarse(const Backward& pass, std::int64_t batch, std::int64_t kv_head,
                          void* scratch);

}  // namespace fovea::cpu

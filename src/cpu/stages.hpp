// The stages of the CPU engine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/engine.hpp"
#include "cpu/kernels/kernel.hpp"

namespace fovea::cpu {

/// Less work than this many elements is not worth waking other threads.
constexpr std::int64_t kLeastSharedWork = 1 << 15;

void norm_rope_tokens(const detail::NormRopeArgs& args);
void prepare_blocks(const KvFormat& format, const detail::PrepareArgs& args);

/// How many pieces a call can share out between threads.
std::int64_t tile_count(const detail::Problem& problem);
std::size_t scratch_bytes_per_thread();
void attend_tiles(const detail::Problem& problem, const Kernel& kernel, int threads,
                  const detail::AttendArgs& args);

std::size_t sparse_workspace_bytes(const detail::Problem& problem, int threads);
/// Every stage of a sparse call, in the workspace `args.scratch`.
void attend_sparse_tiles(const detail::Problem& problem, const Kernel& kernel, int threads,
                         detail::PrepareArgs keys, detail::AttendArgs args,
                         const detail::SparseArgs& sparse);

void merge_parts(std::span<const detail::Result> parts, const detail::Shape& shape,
                 const detail::Result& merged);

}  // namespace fovea::cpu

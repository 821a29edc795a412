// The stages of the CPU engine.
#pragma once

#include "cpu/kernels/kernel.hpp"

namespace fovea::cpu {

/// Less work than this many elements is not worth waking other threads.
constexpr std::int64_t kLeastSharedWork = 1 << 15;

void prepare_blocks(const detail::Task& task);
void pool_blocks(const detail::Task& task);
void write_orders(const detail::Task& task);

/// How many pieces a call can share out between threads.
std::int64_t tile_count(const detail::Problem& problem);
std::size_t scratch_bytes_per_thread(const detail::Problem& problem);
/// Finds each tile's route, and attends along it or, with `routes_only`, writes it.
void run_tiles(const detail::Task& task, const Kernel& kernel, int threads);

/// How many pieces a backward pass can work on at once.
std::int64_t backward_job_count(const detail::Problem& problem);
std::size_t backward_bytes(const detail::Problem& problem, int threads);
void run_backward(const detail::Task& task, const detail::BackwardArgs& args, const Kernel& kernel,
                  int threads);

void merge_parts(std::span<const detail::Result> parts, const detail::Shape& shape,
                 const detail::Result& merged);

void norm_rope_tokens(const detail::NormRopeArgs& args);
void norm_rope_gradients(const detail::NormRopeBackwardArgs& args);

}  // namespace fovea::cpu

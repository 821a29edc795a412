// From the caller's sparse options and tensors to what the backends get.
#pragma once

#include <cstdint>

#include "core/engine.hpp"
#include "fovea/attention.hpp"

namespace fovea::detail {

/// With this limit a key block has a 16-bit index.
constexpr std::int64_t kMaxSparseBlocks = std::int64_t{1} << 16;
constexpr std::int64_t kMaxSparseKeys = kMaxSparseBlocks * kBlock;

/// Checks the mode, the grid, the gates and the pattern against each other and against `problem`,
/// whose shapes, masks and recipe have been checked. Without a mode, the result is dense.
Sparsity plan_sparsity(const Problem& problem, const Inputs& inputs, const Options& options);

/// The views of tensors that have passed `plan_sparsity`.
SparseArgs sparse_args(const Problem& problem, const Inputs& inputs, Layout layout);

}  // namespace fovea::detail

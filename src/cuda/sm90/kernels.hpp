// The list of Hopper kernels: a number format, times a head size, times with or without a dense
// mask. Each format is compiled in a unit of its own, under units/.
#pragma once

#include "cuda/sm90/attend.hpp"

namespace fovea::cuda::sm90 {

struct Tiling {
  int head_dim;
  /// Computing warpgroups, of 64 queries each. Three hide the softmax best; two have the registers
  /// for a wide head or a dense mask.
  int groups;
  /// Blocks of keys to a step.
  int blocks;
  /// Steps that shared memory holds.
  int stages;
  /// Whether the warpgroups enter their softmax one at a time.
  bool take_turns;
};

constexpr Tiling exact_tiling(int head_dim, bool dense_mask) {
  return {.head_dim = head_dim,
          .groups = head_dim == 256 || dense_mask ? 2 : 3,
          .blocks = head_dim == 256 ? 1 : 2,
          .stages = head_dim == 64 ? 4 : 2,
          .take_turns = !dense_mask};
}

constexpr Tiling quantized_tiling(int head_dim, bool dense_mask) {
  return {.head_dim = head_dim,
          .groups = head_dim == 256 || dense_mask ? 2 : 3,
          .blocks = 2,
          .stages = head_dim == 256 ? 2 : 384 / head_dim,
          .take_turns = false};
}

/// Whether the softmax can do without exponentials, in the steps that no mask touches.
inline bool uses_byte_weights(const detail::Problem& problem) {
  return problem.kv.qk == QkFormat::kInt8 && problem.kv.k_block == 16 && !problem.dense_mask;
}

template <DType Type>
void attend_exact(const Call& call);

template <QkFormat Kind>
void attend_quantized(const Call& call);

}  // namespace fovea::cuda::sm90

// The Hopper kernels: which there are, and how each is tiled.
#pragma once

#include "cuda/family.hpp"

namespace fovea::cuda::sm90 {

/// See `Family::widest_head`.
constexpr int widest_head(Numbers numbers, Variant variant) {
  switch (variant) {
    case Variant::kPlain:
      return kMaxSlice;
    case Variant::kGeneral:
      return is_exact(numbers) ? 2 * kMaxSlice : kMaxSlice;
    case Variant::kSkip:
    case Variant::kRouted:
      return kMaxSparseHeadDim;
  }
  return 0;
}

struct Tiling {
  int head_dim;
  /// Computing warpgroups, of 64 queries each. Three hide the softmax best; two have the registers
  /// for a wide head or the general modifier; one follows routes of its own.
  int groups;
  /// Blocks of keys to a step.
  int blocks;
  /// Steps that shared memory holds.
  int stages;
  /// Thread blocks to a multiprocessor.
  int residents = 1;
  /// Whether the keys are walked along routes, and not as a range.
  bool routed = false;
  /// Whether thread blocks may share a tile's rows, and two of them their loads, as a cluster.
  bool clusters = false;
  /// Whether the warpgroups enter their softmax one at a time: a ping-pong schedule.
  bool take_turns = false;
};

/// Routes are bound by the L2 cache, so these keep as many loads in flight as shared memory holds.
constexpr Tiling routed_tiling(Kernel kernel) {
  const bool exact = is_exact(kernel.numbers);
  return {.head_dim = kernel.head_dim,
          .groups = 1,
          .blocks = exact ? 1 : 2,
          .stages = (exact ? 384 : 256) / kernel.head_dim - (kernel.head_dim == 64 ? 1 : 0),
          .residents = 2,
          .routed = true};
}

constexpr Tiling tiling_of(Kernel kernel) {
  if (kernel.variant == Variant::kRouted) return routed_tiling(kernel);
  const int head_dim = kernel.head_dim;
  const bool general = kernel.variant == Variant::kGeneral;
  Tiling tiling{.head_dim = head_dim,
                .groups = head_dim >= 256 || general ? 2 : 3,
                .blocks = 2,
                .stages = head_dim == 256 ? 2 : 384 / head_dim,
                .take_turns = !general};
  switch (kernel.numbers) {
    case Numbers::kBf16:
    case Numbers::kFp16:
      if (head_dim >= 256) tiling.blocks = 1;
      tiling.stages = head_dim == 64 ? 4 : (head_dim > kMaxSlice ? 1 : 2);
      break;
    case Numbers::kInt8Fp8:
    case Numbers::kFp8Fp8:
      tiling.take_turns = false;
      break;
    case Numbers::kInt8Fp16:
    case Numbers::kFp8Fp16:
      if (head_dim == 128) tiling.groups = 2;
      break;
  }
  tiling.clusters = tiling.groups == 3;
  return tiling;
}

/// Each format is compiled in a unit of its own, from launch.cu.
template <Numbers N>
void attend_in(const LoopInput& in);

}  // namespace fovea::cuda::sm90

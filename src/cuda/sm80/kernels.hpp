// The mma.sync kernels: which there are, and how each is tiled.
#pragma once

#include "cuda/family.hpp"

namespace fovea::cuda::sm80 {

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
  /// Blocks of queries to a thread block. With two, a warp uses each key that it reads twice.
  int parts = 1;
  /// Blocks of keys to a step.
  int blocks = 1;
  bool routed = false;
  /// Whether it can do all that `Kernel::gathers` asks for.
  bool gathers = false;
  /// See `sums_in_halves`.
  bool halves = false;
};

constexpr Tiling tiling_of(Kernel kernel) {
  // With two blocks of queries, only one such thread block fits in a desktop GPU's 100 KB.
  const bool narrow = kernel.desktop && is_exact(kernel.numbers) && kernel.head_dim == 128;
  return {.head_dim = kernel.head_dim,
          .parts = kernel.variant == Variant::kPlain && kernel.head_dim < 256 && !narrow ? 2 : 1,
          .blocks = kernel.variant == Variant::kSkip ? 2 : 1,
          .routed = kernel.variant == Variant::kRouted,
          .gathers = may_gather(kernel),
          .halves = sums_in_halves(kernel)};
}

/// Each format is compiled in a unit of its own, from launch.cu.
template <Numbers N>
void attend_in(Kernel kernel, const LoopInput& in);

}  // namespace fovea::cuda::sm80

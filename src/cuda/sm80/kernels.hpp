// The list of mma.sync kernels: a number format, times a head size, times a variant. The formats
// are compiled in units of their own, under units/.
#pragma once

#include "cuda/loop.hpp"

namespace fovea::cuda::sm80 {

struct Tiling {
  int head_dim;
  /// Blocks of queries to a thread block. With two, a warp uses each key that it reads twice.
  int parts = 1;
  /// Blocks of keys to a step.
  int blocks = 1;
  bool routed = false;
};

constexpr Tiling tiling_of(int head_dim, Variant variant) {
  return {.head_dim = head_dim,
          .parts = variant == Variant::kPlain && head_dim < 256 ? 2 : 1,
          .blocks = variant == Variant::kSkip ? 2 : 1,
          .routed = variant == Variant::kRouted};
}

template <DType Type>
void attend_exact(const Call& call);

template <QkFormat Kind, PvFormat Pv>
void attend_quantized(const Call& call);

}  // namespace fovea::cuda::sm80

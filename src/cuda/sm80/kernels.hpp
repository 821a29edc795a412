// The list of mma.sync kernels: a number format, times a head size, times a variant: plain, with a
// dense mask, skipping, or routed. The formats are compiled in units of their own, under units/.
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

template <DType Type>
void attend_exact(const Call& call);

template <QkFormat Kind, PvFormat Pv>
void attend_quantized(const Call& call);

}  // namespace fovea::cuda::sm80

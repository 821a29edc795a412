// How many steps Hopper's 8-bit accumulator may sum before the loop adds them up in fp32.
#pragma once

#include "core/fp8_values.hpp"
#include "cuda/device.cuh"

namespace fovea::cuda {

/// A whole warp finds it from a head's leans, which may be null and are `padded` long.
FOVEA_INLINE int stretch_of(const float* leans, std::int64_t head, int padded, int head_dim) {
  if (leans == nullptr) return detail::kLongestStretch;
  leans += head * padded + lane();
  float squares = 0;
#pragma unroll
  for (int i = 0; i < padded; i += kWarp) squares += __ldg(leans + i) * __ldg(leans + i);
  return uniform(
      detail::stretch_steps(__fdividef(warp_sum(squares), static_cast<float>(head_dim))));
}

}  // namespace fovea::cuda

// Lets the schedule and the key walks compile without CUDA, so that tests run them on the host.
#pragma once

#include <algorithm>
#include <bit>

#include "core/numerics.hpp"

#ifdef __CUDACC__
#define FOVEA_INLINE __device__ __forceinline__
#else
#define FOVEA_INLINE inline
#endif

namespace fovea::cuda {

using detail::ceil_div;
constexpr int kWarp = 32;

#ifdef __CUDACC__
FOVEA_INLINE int lowest_bit(unsigned bits) { return __ffs(static_cast<int>(bits)) - 1; }
FOVEA_INLINE int count_bits(unsigned bits) { return __popc(bits); }
#else
inline int count_bits(unsigned bits) { return std::popcount(bits); }
inline int lowest_bit(unsigned bits) { return std::countr_zero(bits); }
using std::max, std::min;
#endif

}  // namespace fovea::cuda

// Small pieces that every kernel file uses: element types, warp votes and launching.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cuda/portable.hpp"
#include "cuda/runtime.hpp"

namespace fovea::cuda {

using detail::kBlock;
using detail::View;

/// Whether the architecture being compiled has E4M3 instructions.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
constexpr bool kHasFp8 = false;
#else
constexpr bool kHasFp8 = true;
#endif

constexpr unsigned kAllLanes = 0xffffffff;

FOVEA_INLINE int lane() { return static_cast<int>(threadIdx.x % kWarp); }
FOVEA_INLINE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

/// Tells the compiler that all lanes hold the same value, so that it may use a uniform register.
FOVEA_INLINE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

FOVEA_INLINE unsigned shared_address(const void* data) {
  return static_cast<unsigned>(__cvta_generic_to_shared(data));
}

/// Combines `value` over four neighbouring lanes.
template <class Combine>
FOVEA_INLINE float over_quad(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}
FOVEA_INLINE float quad_sum(float value) {
  return over_quad(value, [](float a, float b) { return a + b; });
}
FOVEA_INLINE float quad_max(float value) {
  return over_quad(value, [](float a, float b) { return fmaxf(a, b); });
}

FOVEA_INLINE float warp_sum(float value) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

FOVEA_INLINE int warp_sum(int value) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, value));
}

/// The sum of `count` over the lanes before this one.
FOVEA_INLINE int sum_before(int count) {
  int sum = count;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int other = __shfl_up_sync(kAllLanes, sum, step);
    if (lane() >= step) sum += other;
  }
  return sum - count;
}

// Unlike fmaxf and fminf, these pass a NaN on.
FOVEA_INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FOVEA_INLINE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Start to fetch an address into the L1 cache, and into the L2 cache.
FOVEA_INLINE void prefetch_near(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}
FOVEA_INLINE void prefetch_far(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FOVEA_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FOVEA_INLINE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The largest power of two that is not above a positive `x`.
FOVEA_INLINE float power_of_two_below(float x) {
  return __uint_as_float(__float_as_uint(x) & 0x7f800000);
}

/// Of a power of two from 2^-126 to 2^126.
FOVEA_INLINE float inverse_of_power(float x) {
  return __uint_as_float(0x7f000000 - __float_as_uint(x));
}

/// Two floats as two 16-bit numbers, the first in the low half.
template <class T>
FOVEA_INLINE std::uint32_t pack_pair(float first, float second) {
  std::uint32_t pair = 0;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

/// As `pack_pair<__half>`, but saturating.
FOVEA_INLINE std::uint32_t pack_finite_halves(float first, float second) {
  std::uint32_t pair = 0;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <class T>
FOVEA_INLINE float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

/// Four floats as four E4M3 bytes, saturating.
FOVEA_INLINE std::uint32_t pack_fp8(float a, float b, float c, float d) {
  std::uint32_t bytes = 0;
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 low, high;"
      " cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
#else
  __trap();  // Planning refuses such a call.
#endif
  return bytes;
}

/// Four E4M3 bytes as two pairs of fp16 numbers.
FOVEA_INLINE void widen_fp8(std::uint32_t bytes, std::uint32_t (&pairs)[2]) {
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(bytes));
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const std::uint32_t high = __byte_perm(bytes, 0, i == 0 ? 0x1404 : 0x3424);
    const std::uint32_t size = high & 0x7f007f00;
    // Only NaN carries into the bit that then fills the exponent.
    const std::uint32_t bits =
        (high & 0x80008000) | (size | ((size + 0x01000100) & 0x80008000)) >> 1;
    const __half2 pair = reinterpret_cast<const __half2&>(bits) * __float2half2_rn(256);
    pairs[i] = reinterpret_cast<const std::uint32_t&>(pair);
  }
#endif
}

/// Eight E4M3 bytes as 16-bit numbers of either type, which hold them exactly.
template <class T>
FOVEA_INLINE uint4 widen_eight(std::uint32_t first, std::uint32_t second) {
  std::uint32_t pairs[2][2];
  widen_fp8(first, pairs[0]);
  widen_fp8(second, pairs[1]);
  const auto convert = [](std::uint32_t pair) {
    if constexpr (std::is_same_v<T, __half>) return pair;
    const float2 x = unpack_pair<__half>(pair);
    return __byte_perm(__float_as_uint(x.x), __float_as_uint(x.y), 0x7632);
  };
  return {convert(pairs[0][0]), convert(pairs[0][1]), convert(pairs[1][0]), convert(pairs[1][1])};
}

/// Calls `use.operator()<I>()` for each I below `N`.
template <int N, class Use>
FOVEA_INLINE void each_index(Use use) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (use.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, N>{});
}

template <auto Key, class T>
struct Case;
template <auto Key, class... Cases>
struct Match;
template <auto Key, class T, class... Rest>
struct Match<Key, Case<Key, T>, Rest...> : std::type_identity<T> {};
template <auto Key, class Other, class... Rest>
struct Match<Key, Other, Rest...> : Match<Key, Rest...> {};

/// `Switch<Key, Case<A, T>, Case<B, U>>` is the type in Key's case. With none, it is an error.
template <auto Key, class... Cases>
using Switch = Match<Key, Cases...>::type;

/// Calls `use` with a value of the C++ type of a floating-point `dtype`.
template <class Use>
FOVEA_INLINE auto with_float_type(DType dtype, Use use) {
  if (dtype == DType::kBFloat16) return use(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return use(__half{});
  return use(float{});
}

FOVEA_INLINE float load_float(const void* data, DType dtype, std::int64_t index) {
  return with_float_type(
      dtype, [&]<class T>(T) { return static_cast<float>(static_cast<const T*>(data)[index]); });
}

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), std::int64_t blocks, int threads, int shared_bytes,
            cudaStream_t stream, const Args&... args) {
  if (blocks == 0) return;
  kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes, stream>>>(args...);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace fovea::cuda

// A warp's own matrix instructions, ldmatrix and mma.sync.
#pragma once

#include "cuda/device.cuh"

namespace fovea::cuda {

/// Four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
struct Matrices {
  std::uint32_t of[4];

  static FOVEA_INLINE Matrices load(unsigned address) {
    Matrices m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.of[0]), "=r"(m.of[1]), "=r"(m.of[2]), "=r"(m.of[3])
                 : "r"(address));
    return m;
  }
  static FOVEA_INLINE Matrices load_transposed(unsigned address) {
    Matrices m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.of[0]), "=r"(m.of[1]), "=r"(m.of[2]), "=r"(m.of[3])
                 : "r"(address));
    return m;
  }
  /// Needs sm_90.
  static FOVEA_INLINE void store(unsigned address, const std::uint32_t* of) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(of[0]), "r"(of[1]), "r"(of[2]), "r"(of[3])
                 : "memory");
  }
};

#define FOVEA_MMA(kind, constraint, d)                                                            \
  asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : constraint((d)[0]), constraint((d)[1]), constraint((d)[2]), constraint((d)[3])            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// `d += a * b`, for 16 rows by 8 columns over 32 bytes of `T`.
template <class T, class Sum>
FOVEA_INLINE void mma(Sum* d, const std::uint32_t* a, const std::uint32_t* b) {
  if constexpr (std::is_same_v<T, std::int8_t>) {
    FOVEA_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", d);
  } else if constexpr (std::is_same_v<T, __half>) {
    FOVEA_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", d);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    FOVEA_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", d);
  } else if constexpr (kHasFp8) {
    static_assert(std::is_same_v<T, __nv_fp8_e4m3>);
    FOVEA_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f", reinterpret_cast<float*>(d));
  }
}

/// The same over 8 floats, of which it reads 11 bits each.
FOVEA_INLINE void mma_tf32(float* d, const float (&left)[4], const float (&right)[2]) {
  const auto bits = [](float x) { return __float_as_uint(x); };
  const std::uint32_t a[4] = {bits(left[0]), bits(left[1]), bits(left[2]), bits(left[3])};
  const std::uint32_t b[2] = {bits(right[0]), bits(right[1])};
  FOVEA_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", d);
}

#undef FOVEA_MMA

#define FOVEA_MMA(kind)                                                           \
  asm("mma.sync.aligned." kind " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
      : "+r"(rows[0]), "+r"(rows[1])                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// The sums of such a product in fp16: a pair for each of the thread's rows.
struct HalfSums {
  std::uint32_t rows[2];

  template <class T>
  FOVEA_INLINE void add(const std::uint32_t* a, const std::uint32_t* b) {
    if constexpr (std::is_same_v<T, __half>) {
      FOVEA_MMA("m16n8k16.row.col.f16.f16.f16.f16");
    } else if constexpr (kHasFp8) {
      static_assert(std::is_same_v<T, __nv_fp8_e4m3>);
      FOVEA_MMA("m16n8k32.row.col.f16.e4m3.e4m3.f16");
    }
  }

  /// Sum `i` of the four that `mma` has.
  FOVEA_INLINE float operator[](int i) const {
    const float2 pair = unpack_pair<__half>(rows[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

#undef FOVEA_MMA

}  // namespace fovea::cuda

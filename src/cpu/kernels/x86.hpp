// What the x86 kernels share. Each template takes the kernel's own type, so that every kernel file
// gets a copy of its own, compiled with its own flags.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace fovea::cpu {

/// Flushes subnormal results to zero: far from the peak of a row they are common, and each costs
/// over a hundred cycles on Intel's cores.
template <class Isa>
class FlushToZero {
 public:
  FlushToZero() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
};

template <class Isa>
struct Avx512Base {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = std::int32_t __attribute__((vector_size(64)));
  using Mode = FlushToZero<Isa>;
  static constexpr int kRows = 8;
  static constexpr int kVectors = 2;

  /// The unmasked intrinsics draw a false warning about an uninitialised value from GCC 12.
  static constexpr __mmask16 kEveryLane = 0xffff;

  static __m512i raw(Ints x) { return __builtin_bit_cast(__m512i, x); }
  static Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(kEveryLane, a, b); }
  static Floats exp2(Floats x) {
    // x - floor(x), which is 0 for -inf; VSCALEFPS then multiplies by 2^floor(x).
    const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Floats p = f * 0.00186713057F + 0.00901702925F;
    p = p * f + 0.0557999139F;
    p = p * f + 0.24016445F;
    p = p * f + 0.693151312F;
    return _mm512_maskz_scalef_ps(kEveryLane, p * f + 1.0F, x);
  }
  static Floats widen_fp16(const void* source) {
    return _mm512_maskz_cvtph_ps(kEveryLane,
                                 _mm256_loadu_si256(static_cast<const __m256i*>(source)));
  }
};

template <class Isa>
struct Avx512VnniBase : Avx512Base<Isa> {
  using Base = Avx512Base<Isa>;
  using typename Base::Ints;
  static constexpr bool kLimitsPairs = false;

  static Ints dot_int8(Ints sums, Ints keys, Ints queries) {
    return __builtin_bit_cast(
        Ints, _mm512_dpbusd_epi32(Base::raw(sums), Base::raw(keys), Base::raw(queries)));
  }
};

}  // namespace fovea::cpu

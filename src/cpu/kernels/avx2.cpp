// AVX2 with FMA and F16C: Haswell, Zen and later.
#include "cpu/kernels/step.hpp"
#include "cpu/kernels/x86.hpp"

namespace fovea::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = std::int32_t __attribute__((vector_size(32)));
  using Mode = FlushToZero<Avx2>;
  static constexpr int kRows = 4;
  /// Three would need all 16 registers, and GCC then keeps some of the sums in memory.
  static constexpr int kVectors = 2;
  static constexpr bool kLimitsPairs = true;

  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Floats widen_fp16(const void* source) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
  }
  static Ints dot_int8(Ints sums, Ints keys, Ints queries) {
    const __m256i pairs = _mm256_maddubs_epi16(__builtin_bit_cast(__m256i, keys),
                                               __builtin_bit_cast(__m256i, queries));
    return sums + __builtin_bit_cast(Ints, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

}  // namespace

constinit const Kernel kAvx2Kernel = Step<Avx2>::kernel();

}  // namespace fovea::cpu

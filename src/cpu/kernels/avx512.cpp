// AVX-512 F, BW, DQ and VL: Skylake.
#include "cpu/kernels/step.hpp"
#include "cpu/kernels/x86.hpp"

namespace fovea::cpu {
namespace {

struct Avx512 : Avx512Base<Avx512> {
  static constexpr bool kLimitsPairs = true;

  static Ints dot_int8(Ints sums, Ints keys, Ints queries) {
    const __m512i pairs = _mm512_maddubs_epi16(raw(keys), raw(queries));
    return sums + __builtin_bit_cast(Ints, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  }
};

}  // namespace

constinit const Kernel kAvx512Kernel = Step<Avx512>::kernel();

}  // namespace fovea::cpu

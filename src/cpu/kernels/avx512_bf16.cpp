// AVX-512 with VNNI and BF16: Zen 4, Cooper Lake, Sapphire Rapids and later.
#include "cpu/kernels/step.hpp"
#include "cpu/kernels/x86.hpp"

namespace fovea::cpu {
namespace {

struct Avx512Bf16 : Avx512VnniBase<Avx512Bf16> {
  static Floats dot_bf16(Floats sums, Ints a, Ints b) {
    return _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }
};

}  // namespace

constinit const Kernel kAvx512Bf16Kernel = Step<Avx512Bf16>::kernel();

}  // namespace fovea::cpu

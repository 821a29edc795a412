// AVX-512 with VNNI: Cascade Lake and later.
#include "cpu/kernels/step.hpp"
#include "cpu/kernels/x86.hpp"

namespace fovea::cpu {
namespace {

struct Avx512Vnni : Avx512VnniBase<Avx512Vnni> {};

}  // namespace

constinit const Kernel kAvx512VnniKernel = Step<Avx512Vnni>::kernel();

}  // namespace fovea::cpu

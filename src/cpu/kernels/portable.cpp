// Four float lanes, which the compiler maps to NEON, SSE2 or scalars. It is built with the
// library's own flags, so it alone may call the shared inline functions.
#include "cpu/codecs.hpp"
#include "cpu/kernels/step.hpp"

namespace fovea::cpu {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = std::int32_t __attribute__((vector_size(16)));
  struct Mode {};
  static constexpr int kRows = 4;
  static constexpr int kVectors = 2;
  static constexpr bool kLimitsPairs = false;

  static Floats max(Floats a, Floats b) { return a > b ? a : b; }
  static Floats widen_fp16(const void* source) {
    const auto* codes = static_cast<const Fp16::Code*>(source);
    Floats values{};
    for (int i = 0; i < 4; ++i) values[i] = Fp16::decode(codes[i]);
    return values;
  }
};

}  // namespace

constinit const Kernel kPortableKernel = Step<Portable>::kernel();

}  // namespace fovea::cpu

// Vector arithmetic over an instruction set, in the vector extensions of GCC and Clang.
//
// An instruction set `Isa` is a type in its kernel file's unnamed namespace, which gives all that
// is instantiated with it internal linkage. Code in this folder calls nothing else that is inline,
// the standard library included (see kernel.hpp). `Isa` has:
//   Floats, Ints       vectors of float and int32, of at most `kPanel` lanes
//   kRows, kVectors    the block of sums that its registers hold
//   max(a, b)          a > b ? a : b
//   widen_fp16(p)      loads one vector of fp16
//   Mode               an object that sets the floating-point mode while it lives
//   dot_bf16, dot_int8 optional: add the products within each 32-bit word to a sum
//   exp2               optional: a faster `Simd::exp2`
//   kLimitsPairs       see `Kernel::limits_pairs`
#pragma once

#include "cpu/kernels/kernel.hpp"

namespace fovea::cpu {

template <class Isa>
struct Simd {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  static constexpr std::int32_t kHighHalf = -0x10000;

  template <class T = Floats>
  static T load(const void* source) {
    T value;
    __builtin_memcpy(&value, source, sizeof(T));
    return value;
  }
  template <class T>
  static void store(void* target, T value) {
    __builtin_memcpy(target, &value, sizeof(T));
  }

  static Ints bits(Floats x) { return __builtin_bit_cast(Ints, x); }
  static Floats from_bits(Ints x) { return __builtin_bit_cast(Floats, x); }
  static Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
  static Floats splat(float x) { return x - Floats{}; }

  /// Gives `x` if either is NaN.
  static Floats at_least(Floats x, Floats least) { return Isa::max(least, x); }

  /// 2^x for x <= 0, to 2 parts in 10^7: exactly 1 at 0, and 0 for -inf. NaN stays NaN.
  static Floats exp2(Floats x) {
    if constexpr (requires { Isa::exp2(x); }) return Isa::exp2(x);
    // Adding this leaves round(x), with the exponent's bias, in the lowest bits.
    constexpr float kShift = 0x1.8p23F + 127;
    x = at_least(x, splat(-127));
    const Floats shifted = x + kShift;
    const Floats f = x - (shifted - kShift);
    Floats p = splat(0.00132647272F);
    p = p * f + 0.00967151281F;
    p = p * f + 0.0555073374F;
    p = p * f + 0.240222421F;
    p = p * f + 0.693146978F;
    p = p * f + 1.0F;
    return p * from_bits(bits(shifted) << 23);
  }

  /// To 1 part in 10^6, even near 0, where a large cap puts every score. NaN stays NaN.
  static Floats tanh(Floats x) {
    const Floats magnitude = from_bits(bits(x) & 0x7fffffff);
    const Floats decay = exp2(magnitude * (-2 * detail::kLog2E));
    const Floats far =
        from_bits(bits((1.0F - decay) / (1.0F + decay)) | (bits(x) ^ bits(magnitude)));
    const Floats square = x * x;
    Floats series = splat(62.0F / 2835);
    series = series * square - 17.0F / 315;
    series = series * square + 2.0F / 15;
    series = series * square - 1.0F / 3;
    return magnitude < 0.25F ? x + x * square * series : far;
  }

  /// Rounds a weight to bf16. A NaN may be lost; `Tile::sum` keeps it.
  static Floats round_to_bf16(Floats x) { return from_bits((bits(x) + 0x8000) & kHighHalf); }
};

}  // namespace fovea::cpu

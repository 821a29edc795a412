// The number formats, one element at a time. They round to nearest even, and select instead of
// branching so that loops over them vectorise. `kGroup` depths share a word of a panel.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "cpu/kernels/kernel.hpp"

namespace fovea::cpu {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

constexpr std::int32_t bits_of(float x) { return std::bit_cast<std::int32_t>(x); }
constexpr float float_of(std::int32_t bits) { return std::bit_cast<float>(bits); }
constexpr std::int32_t kMagnitudeBits = 0x7fffffff;
constexpr std::int32_t kExponentBits = 0x7f800000;

/// `condition ? a : b` as arithmetic, which compilers keep free of branches.
constexpr std::int32_t select(bool condition, std::int32_t a, std::int32_t b) {
  const std::int32_t mask = -static_cast<std::int32_t>(condition);
  return (a & mask) | (b & ~mask);
}

/// The exponent and mantissa fields of a small float format, without its special values.
template <int kMantissa, int kBias>
struct Fields {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr std::int32_t kRebias = (127 - kBias) << 23;
  static constexpr std::int32_t kLeastNormal = kRebias + (1 << 23);
  /// The float whose last place is the format's least step.
  static constexpr std::int32_t kSubnormalShift = kLeastNormal + (kDropped << 23);

  static constexpr std::int32_t encode(std::int32_t magnitude) {
    const std::int32_t half = (1 << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
    const std::int32_t subnormal =
        bits_of(float_of(magnitude) + float_of(kSubnormalShift)) - kSubnormalShift;
    return select(magnitude < kLeastNormal, subnormal, (magnitude - kRebias + half) >> kDropped);
  }
  static constexpr std::int32_t decode(std::int32_t fields) {
    const float subnormal = float_of(kSubnormalShift + fields) - float_of(kSubnormalShift);
    return select(fields < (1 << kMantissa), bits_of(subnormal), (fields << kDropped) + kRebias);
  }
};

struct Fp32 {
  using Code = float;
  static constexpr int kGroup = 1;
  static constexpr Code encode(float x) { return x; }
  static constexpr float decode(Code code) { return code; }
};

struct Bf16 {
  using Code = std::uint16_t;
  static constexpr int kGroup = 2;
  static Code encode(float x) {
    // NaN is replaced first, since rounding could carry its bits into a number.
    const auto bits =
        std::bit_cast<std::uint32_t>(select(std::isnan(x), bits_of(kNaN), bits_of(x)));
    return static_cast<Code>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
  }
  static constexpr float decode(Code code) { return float_of(code << 16); }
};

struct Fp16 {
  using Code = std::uint16_t;
  static constexpr int kGroup = 1;
  static constexpr Code encode(float x) {
    const std::int32_t magnitude = bits_of(x) & kMagnitudeBits;
    const std::int32_t fields = std::min(Fields<10, 15>::encode(magnitude), 0x7c00);
    return static_cast<Code>(select(magnitude > kExponentBits, 0x7e00, fields) |
                             ((bits_of(x) >> 16) & 0x8000));
  }
  static constexpr float decode(Code code) {
    const std::int32_t fields = code & 0x7fff;
    return float_of(Fields<10, 15>::decode(fields) | select(fields >= 0x7c00, kExponentBits, 0) |
                    ((code & 0x8000) << 16));
  }
};

/// E4M3, which saturates at 448 and has a NaN but no infinity.
struct Fp8 {
  using Code = std::uint8_t;
  static constexpr int kGroup = 1;
  static constexpr Code encode(float x) {
    const std::int32_t magnitude = bits_of(x) & kMagnitudeBits;
    const std::int32_t fields = std::min(Fields<3, 7>::encode(magnitude), 0x7e);
    return static_cast<Code>(select(magnitude > kExponentBits, 0x7f, fields) |
                             ((bits_of(x) >> 24) & 0x80));
  }
  static constexpr float decode(Code code) {
    const std::int32_t fields = code & 0x7f;
    return float_of(select(fields == 0x7f, bits_of(kNaN), Fields<3, 7>::decode(fields)) |
                    ((code & 0x80) << 24));
  }
};

/// Saturates at 127, and stores `kOffset` more. NaN gives some number: the scale must carry it.
template <int kOffset>
struct Int8 {
  using Code = std::uint8_t;
  static constexpr int kGroup = 4;
  static constexpr Code encode(float x) {
    // Adding this leaves the rounded integer in the lowest bits.
    constexpr float kShift = 0x1.8p23F + kOffset;
    return static_cast<Code>(
        bits_of(std::min(std::max(x, -detail::kInt8Max), detail::kInt8Max) + kShift));
  }
  static constexpr float decode(Code code) {
    return static_cast<float>((code ^ (128 - kOffset)) - 128);
  }
};

/// Calls `body` with the codec of a floating-point tensor type.
template <class Body>
void with_codec(DType dtype, Body body) {
  switch (dtype) {
    case DType::kBFloat16:
      return body(Bf16{});
    case DType::kFloat16:
      return body(Fp16{});
    case DType::kFloat8E4M3:
      return body(Fp8{});
    case DType::kFloat32:
      return body(Fp32{});
    case DType::kBool:
    case DType::kInt32:
      std::abort();
  }
}

/// Calls `body` with the codec of prepared keys or values.
template <class Body>
void with_codec(Coding coding, Body body) {
  switch (coding) {
    case Coding::kFloat32:
      return body(Fp32{});
    case Coding::kFloat16:
      return body(Fp16{});
    case Coding::kBFloat16:
      return body(Bf16{});
    case Coding::kInt8:
      return body(Int8<kKeyOffset>{});
    case Coding::kFp8:
      return body(Fp8{});
  }
}

}  // namespace fovea::cpu

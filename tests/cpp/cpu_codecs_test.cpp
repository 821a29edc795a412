// The CPU's number formats against their definitions, code by code.
#include <gtest/gtest.h>

#include <cmath>

#include "arrays.hpp"
#include "cpu/codecs.hpp"

namespace fovea::test {
namespace {

/// Checks each code up to `last`, and the rounding on both sides of each midpoint and on it.
template <class Codec>
void check_codes(Float16Format format, int last, int sign_bit) {
  for (int code = 0; code <= last; ++code) {
    const auto value = static_cast<float>(format.decode(code));
    ASSERT_EQ(Codec::decode(code), value) << code;
    ASSERT_EQ(Codec::decode(code | sign_bit), -value) << code;
    ASSERT_EQ(Codec::encode(value), code);
    ASSERT_EQ(Codec::encode(-value), code | sign_bit);
    if (code == last) break;
    const auto middle = static_cast<float>((format.decode(code + 1) + value) / 2);
    ASSERT_EQ(Codec::encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(Codec::encode(middle), code + code % 2);
    ASSERT_EQ(Codec::encode(std::nextafter(middle, cpu::kInfinity)), code + 1);
  }
  for (const float nan : {cpu::kNaN, cpu::float_of(-1), cpu::float_of(0x7f800001)}) {
    EXPECT_TRUE(std::isnan(Codec::decode(Codec::encode(nan))));
  }
}

TEST(CpuCodecs, Bf16) {
  check_codes<cpu::Bf16>(Float16Format::of(DType::kBFloat16), 0x7f7f, 0x8000);
  EXPECT_EQ(cpu::Bf16::decode(cpu::Bf16::encode(-cpu::kInfinity)), -kInf);
}

TEST(CpuCodecs, Fp16) {
  check_codes<cpu::Fp16>(Float16Format::of(DType::kFloat16), 0x7bff, 0x8000);
  EXPECT_EQ(cpu::Fp16::decode(cpu::Fp16::encode(65519)), 65504);
  EXPECT_EQ(cpu::Fp16::decode(cpu::Fp16::encode(65520)), kInf);
  EXPECT_EQ(cpu::Fp16::decode(cpu::Fp16::encode(-1e30F)), -kInf);
}

TEST(CpuCodecs, Fp8Saturates) {
  check_codes<cpu::Fp8>({.mantissa_bits = 3, .bias = 7}, 0x77, 0x80);
  // E4M3 spends its last exponent on numbers, where IEEE formats keep infinity.
  for (int code = 0x78; code < 0x7f; ++code) {
    const auto value = static_cast<float>(256 + 32 * (code - 0x78));
    EXPECT_EQ(cpu::kFp8Table.values[code], value);
    EXPECT_EQ(cpu::Fp8::encode(value + 15), code);
  }
  EXPECT_EQ(cpu::Fp8::decode(cpu::Fp8::encode(-cpu::kInfinity)), -448);
}

TEST(CpuCodecs, Int8RoundsToEvenAndSaturates) {
  using Key = cpu::Int8<cpu::kKeyOffset>;
  for (const auto& [x, rounded] :
       {std::pair{0.5F, 0}, {1.5F, 2}, {-2.5F, -2}, {126.6F, 127}, {1e30F, 127}, {-200.0F, -127}}) {
    EXPECT_EQ(Key::encode(x), rounded + cpu::kKeyOffset);
    EXPECT_EQ(Key::decode(Key::encode(x)), rounded);
    EXPECT_EQ(static_cast<std::int8_t>(cpu::Int8<0>::encode(x)), rounded);
  }
}

}  // namespace
}  // namespace fovea::test

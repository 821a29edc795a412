// The rules and constants that every backend's arithmetic shares. Scores are in log2 units.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/views.hpp"
#include "fovea/options.hpp"

namespace fovea::detail {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

/// Tokens to a block: the unit of prepared data and of every key walk.
constexpr int kBlock = 64;

constexpr float kInt8Max = 127;
constexpr float kFp8Max = 448;

/// The magnitude that a token's largest channel is scaled to.
FOVEA_HOST_DEVICE constexpr float largest_code(QkFormat format) {
  switch (format) {
    case QkFormat::kInt8:
      return kInt8Max;
    case QkFormat::kFp8:
      break;
  }
  return kFp8Max;
}

/// Magnitudes are raised to this before a scale is taken, so that its reciprocal stays finite.
constexpr float kLeastMagnitude = 0x1p-110F;

/// The reference of a row that has seen no key. It lies below every score but -inf.
constexpr float kNoScore = -0x1.fffffep127F;

/// An additive mask's value in log2 units. A finite value stays finite, and above `kNoScore`.
FOVEA_HOST_DEVICE inline float mask_bias(float value) {
  return value > -INFINITY ? fmaxf(value * kLog2E, -0x1p126F) : value;
}

/// A key whose bias lies more than this below the largest of its key mask counts as padding, as
/// with masks of -10000: it is attended to, but enters no mean and no scale. That is right
/// only while every query also sees the largest, so in 8 bits an additive key mask is never folded
/// into keys of which a query may see just a part.
constexpr float kPaddingBias = 1000 * kLog2E;

/// Q and K are multiplied by these signs before the Hadamard transform, which would otherwise
/// gather a vector of equal channels into one.
FOVEA_HOST_DEVICE constexpr float rotation_sign(int channel) {
  const auto bit = [channel](int i) { return (channel >> i) & 1; };
  const int odd = (bit(0) & bit(1)) ^ (bit(2) & bit(5)) ^ (bit(3) & bit(4)) ^ (bit(6) & bit(7));
  return odd != 0 ? -1.0F : 1.0F;
}

template <class T>
FOVEA_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FOVEA_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace fovea::detail

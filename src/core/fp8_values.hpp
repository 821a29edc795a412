// The rules of attention with E4M3 weights and values, which the GPU's loops and the CPU's model of
// Hopper share. docs/numerics.md gives the reasons. Scores are in log2 units.
#pragma once

#include "core/numerics.hpp"

namespace fovea::detail {

/// What prepare makes of one channel of V.
struct ValueTerms {
  /// Subtracted before rounding.
  float offset;
  /// The mean sign of what is left, from -1 to 1.
  float lean;
  /// One over the mean magnitude, or 0 for a channel of zeros.
  float inverse_magnitude;

  FOVEA_HOST_DEVICE ValueTerms(float mean, float magnitude, float low, float high, bool smooth) {
    const bool usable = magnitude > kLeastMagnitude && magnitude < INFINITY;
    inverse_magnitude = usable ? 1 / magnitude : 0;
    offset = 0;
    // The mean of what is left, over its mean magnitude.
    float ratio = usable ? mean * inverse_magnitude : 0;
    if (smooth && usable && (low > 0 || high < 0)) {
      // Rounding is relative, so only as much of the mean is subtracted as makes no value larger.
      const float least = fminf(fabsf(low), fabsf(high));
      offset = copysignf(fminf(fabsf(mean), 2 * least), mean);
      // The least value lies about five mean deviations from the mean.
      const float left = (mean - offset) * inverse_magnitude;
      const float deviation = (1 - least * inverse_magnitude) / 5;
      ratio = left != 0 ? left / sqrtf(left * left + deviation * deviation) : 0;
    }
    // The mean sign of a normal distribution with that ratio, to within 0.04.
    constexpr float kSlope = 0.63662F;  // 2 / pi
    lean = ratio * (kSlope + (1 - kSlope) * (ratio * ratio) * (ratio * ratio));
  }
};

/// A key's value is small if its channels average less than this share of their mean magnitudes.
constexpr float kSmallValue = 1.0F / 3;

/// One channel's part in a sum that is negative if the key's value is small.
FOVEA_HOST_DEVICE inline float size_term(float value, float inverse_magnitude) {
  return fmaf(fabsf(value), inverse_magnitude, inverse_magnitude > 0 ? -kSmallValue : 0);
}

/// Whether a key with a small value leads so far that E4M3 weights could lose the keys that carry
/// the output. `others` is the best score of those that share its reference.
FOVEA_HOST_DEVICE inline bool is_sink(float score, float others) { return score > others + 1; }

/// log2 of 224, the weight of a row's best score when its reference is set, and of 448, the
/// largest.
constexpr float kFreshWeight = 7.807355F;
constexpr float kMostWeight = 8.807355F;
/// log2 of the fp16 weight of a row's best score in a step with a sink.
constexpr float kWidenedWeight = 15;

/// Read as an integer, an E4M3 byte is nearly 8 * log2(value) + 56. Between powers of two its
/// values lie on a chord above the exponential, 4.06% on average. Lowering the byte by 8 *
/// log2(1.0406) makes such weights right on average, so they can be mixed with true exponentials.
/// It also gives byte 118 to 224, which is exactly its value.
constexpr float kByteOfOne = 55.541F;
/// The largest factor from an INT8 product to a score at which the byte can be made in one step.
constexpr float kMostByteFactor = 1.0F / 256;

/// How many powers of two a stretch's reference starts above its first `top` score. Room saves most
/// later raises, and costs the smallest weights as much range, so a row takes it only as far as its
/// sum is known to exceed that score. Whole powers of two leave the top weight exact.
FOVEA_HOST_DEVICE inline float room_above(float top, float known_lse) {
  return fminf(rintf(fmaxf(known_lse - top, 0)), 2);
}

// A stretch is a run of steps of 128 keys whose products stay in Hopper's truncating accumulator.

constexpr int kLongestStretch = 16;
/// The shortest stretch, and the steps between two checks of a stretch's loss.
constexpr int kCheckedSteps = 4;

/// The drift that is left after `restored` grows with a head's lean and the stretch's length.
FOVEA_HOST_DEVICE inline int stretch_steps(float mean_square_lean) {
  constexpr float kMostLeanSteps = 2.5F;
  int steps = kLongestStretch;
  while (steps > kCheckedSteps &&
         mean_square_lean * static_cast<float>(steps * steps) > kMostLeanSteps * kMostLeanSteps) {
    steps /= 2;
  }
  return steps;
}

/// Every key has this value in one more channel, the probe. Its sum falls short of this times the
/// sum of the weights by what the accumulator lost. Like a typical value it uses all of its bits.
constexpr float kProbe = 1.625F;
constexpr std::uint8_t kProbeByte = 0x3d;

FOVEA_HOST_DEVICE inline float lost_weight(float weight, float probe) {
  return fmaf(probe, -1 / kProbe, weight);
}

/// The share of a walk that the longest stretch holds.
FOVEA_HOST_DEVICE inline float stretch_share(int steps) {
  return fminf(kLongestStretch / static_cast<float>(steps), 1);
}

/// Whether a stretch must end early. One that matters little may lose more: it is measured against
/// its `fair` weight, the `stretch_share` of the earlier stretches'.
FOVEA_HOST_DEVICE inline bool loses_too_much(float weight, float probe, float fair) {
  constexpr float kMostLoss = 0.05F;
  // About what the weights that round to zero can add up to in a stretch. The probe misses those.
  constexpr float kUnseen = 15;
  return lost_weight(weight, probe) + kUnseen > kMostLoss * fmaxf(weight, fair);
}

/// The share of its sum that the probe lost.
FOVEA_HOST_DEVICE inline float loss_of(float weight, float probe) {
  return weight > 0 ? lost_weight(weight, probe) / weight : 0;
}

/// Adds back a channel's expected loss. Each product is cut towards zero, at a place that follows
/// the size of the sum, so the losses add up to the probe's times the mean sign of the products.
FOVEA_HOST_DEVICE inline float restored(float sum, float loss, float lean) {
  return fmaf(fabsf(sum) * loss, lean, sum);
}

}  // namespace fovea::detail

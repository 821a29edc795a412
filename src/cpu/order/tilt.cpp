// Weighs each block's keys as the mean query does.
//
// With these weights, a summary's score plus their entropy is exactly the log of the weight that
// the mean query gives the block. For other queries it is that log's tangent.
#include <algorithm>
#include <cmath>

#include "cpu/order/clusters.hpp"

namespace fovea::cpu {
namespace {

/// The root mean square distance of the tokens' features from their mean.
float spread_of(std::span<const std::int32_t> tokens, const Features* features) {
  std::array<std::int64_t, kFeatures> sums{};
  std::int64_t squares = 0;
  for (const std::int32_t token : tokens) {
    for (int i = 0; const std::int64_t x : features[token]) {
      sums[i++] += x;
      squares += x * x;
    }
  }
  squares *= std::ssize(tokens);
  for (const std::int64_t sum : sums) squares -= sum * sum;
  return std::sqrt(static_cast<float>(squares)) / static_cast<float>(tokens.size());
}

/// Fills the weights, of which the largest is 1, and returns the entropy of their shares.
float weigh(std::span<const std::int32_t> tokens, const float* tilts, float* weights) {
  // A key that is not finite reaches the summary through its own numbers.
  const auto tilt = [tilts](int token) { return std::isfinite(tilts[token]) ? tilts[token] : 0; };
  const float top = tilt(std::ranges::max(tokens, {}, tilt));
  float total = 0;
  float depths = 0;
  for (const std::int32_t token : tokens) {
    const float depth = top - tilt(token);
    const float weight = *weights++ = std::exp2(-depth);
    total += weight;
    if (weight > 0) depths += weight * depth;
  }
  return std::log2(total) + depths / total;
}

}  // namespace

void Clusters::tilt_blocks(Place kv_head, float scale) const {
  const Tokens& keys = sides_[kKeys];
  const std::int64_t start = keys.start_of(kv_head);
  const float step = steps_[keys.flat(kv_head.batch, kv_head.head)] * std::abs(scale);
  const int present = parts_[kv_head.batch].present;
  for (int block = 0; block < proxy_blocks_ * kBlock; ++block) {
    float& bias = biases(kv_head.batch, kv_head.head)[block / kBlock][block % kBlock];
    float& worth = worths(kv_head.batch, kv_head.head)[block];
    const int first = block * kBlock;
    bias = worth = -kInfinity;
    if (first >= present) continue;
    const std::span tokens(keys.order + start + first, std::min(present - first, kBlock));
    bias = weigh(tokens, tilts_ + start, weights_ + start + first);
    const float spread = spread_of(tokens, keys.features + start) * step;
    worth = bias + detail::kLog2E * detail::clusters::risk(spread);
  }
}

}  // namespace fovea::cpu

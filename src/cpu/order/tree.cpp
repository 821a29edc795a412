// Cuts a head's tokens down to blocks, each time across the direction that balanced 2-means finds.
#include <algorithm>
#include <cmath>

#include "cpu/order/clusters.hpp"

namespace fovea::cpu {
namespace {

using detail::Segment;

int dot(const Features& a, const Features& b) {
  int sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < kFeatures; ++i) sum += a[i] * b[i];
  return sum;
}

/// Of some tokens' features.
struct Sum {
  std::array<int, kFeatures> of{};
  int count = 0;

  /// It has no branch, since tokens fall on either side by chance.
  void add(const Features& token, bool counts) {
    const auto mask = static_cast<std::int16_t>(counts ? -1 : 0);
#pragma omp simd
    for (int i = 0; i < kFeatures; ++i) of[i] += static_cast<std::int16_t>(token[i] & mask);
    count -= mask;
  }
};

struct Plane {
  Features direction{};
  int threshold = 0;

  /// The plane across `gap`, the way between two means, through `mean + shift * gap`.
  Plane(const PerFeature& mean, const PerFeature& gap, float shift) {
    float largest = 1e-6F;
    for (const float x : gap) largest = std::max(largest, std::abs(x));
    float height = 0;
    for (int i = 0; i < kFeatures; ++i) {
      const float rounded = std::rint(gap[i] * (detail::kInt8Max / largest));
      direction[i] = static_cast<std::int16_t>(rounded);
      height += rounded * (mean[i] + shift * gap[i]);
    }
    threshold = static_cast<int>(std::ceil(height));
  }
};

/// Starts from sides drawn by lot. Each round turns the plane to face the two sides' means, and
/// shifts it towards the share that the first child should have.
Features find_direction(Segment segment, const Features* features, const std::int32_t* order) {
  const int count = std::min(segment.size(), Segment::kChunk);
  std::array<Features, Segment::kChunk> samples;
  Sum all;
  Sum near;
  for (int i = 0; i < count; ++i) {
    samples[i] = features[order[segment.sample(i, count)]];
    all.add(samples[i], true);
    near.add(samples[i], detail::clusters::coin(i));
  }
  const auto ratio = [](int a, int b) { return static_cast<float>(a) / static_cast<float>(b); };
  const float share = ratio(segment.cut() - segment.begin, segment.size());
  PerFeature mean;
  for (int i = 0; i < kFeatures; ++i) mean[i] = ratio(all.of[i], count);

  PerFeature gap{};
  float shift = 0;
  for (int round = 0;; ++round) {
    if (near.count > 0 && near.count < count) {
      for (int i = 0; i < kFeatures; ++i) {
        gap[i] = ratio(all.of[i] - near.of[i], count - near.count) - ratio(near.of[i], near.count);
      }
      if (round > 0) shift += share - ratio(near.count, count);
    } else {
      shift /= 2;
    }
    const Plane plane(mean, gap, shift);
    if (round == detail::clusters::cut_rounds(segment.size())) return plane.direction;
    near = {};
    for (int i = 0; i < count; ++i) {
      near.add(samples[i], dot(samples[i], plane.direction) < plane.threshold);
    }
  }
}

}  // namespace

void cut_tree(Segment root, const Features* features, std::int32_t* order, std::uint64_t* spare) {
  if (root.is_leaf()) return;
  const Features direction = find_direction(root, features, order);
  // A word holds a token below its height, so that of equals the first go to the first child.
  for (int slot = root.begin; slot < root.end; ++slot) {
    const std::uint64_t height = dot(features[order[slot]], direction) + kFeatures * 127 * 127;
    spare[slot] = height << 32 | order[slot];
  }
  std::nth_element(spare + root.begin, spare + root.cut(), spare + root.end);
  for (int slot = root.begin; slot < root.end; ++slot) {
    order[slot] = static_cast<std::int32_t>(spare[slot]);
  }
  for (const bool second : {false, true}) cut_tree(root.child(second), features, order, spare);
}

}  // namespace fovea::cpu

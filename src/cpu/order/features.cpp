// The two passes over the caller's tokens: a sample gives a head its moments, and later its basis
// gives every token its features.
#include <algorithm>
#include <cmath>

#include "cpu/order/clusters.hpp"

namespace fovea::cpu {
namespace {

/// Adds the products of the first `count` rows, up to the panels on the diagonal.
void add_products(const Rows& rows, int count, int width, float* sums) {
  for (int a = 0; a < width; ++a) {
    for (int b = 0; b <= a; b += kFeatures) {
      PerFeature sum{};
      for (int i = 0; i < count; ++i) add_scaled(sum, rows[i][a], &rows[i][b]);
      for (int j = 0; j < kFeatures; ++j) sums[a * width + b + j] += sum[j];
    }
  }
}

/// Rounds and saturates. NaN gives 0.
Features bytes_of(const PerFeature& numbers) {
  constexpr float kRounder = 0x1.8p23F;
  Features features;
  for (int i = 0; i < kFeatures; ++i) {
    const float x = std::isnan(numbers[i]) ? 0 : numbers[i];
    const float byte = std::min(std::max(x, -detail::kInt8Max), detail::kInt8Max);
    features[i] = static_cast<std::int16_t>(byte + kRounder - kRounder);
  }
  return features;
}

}  // namespace

void Clusters::sample_moments(Side side, const detail::View& view, Place kv_head) const {
  const auto [mean, covariance, projection] = basis(side, kv_head);
  const auto channels = static_cast<int>(sides_[side].shape.head_dim);
  const std::int64_t first_head = kv_head.head * group(side);
  const Slots order = slots(side).of(kv_head.batch, first_head);
  const detail::Segment run = parts(side, kv_head.batch).clustered();
  const int count = std::min(run.size(), detail::clusters::kSamples);
  const float share = 1 / static_cast<float>(std::max(count, 1));
  const auto load = [&](int i, Row& row) {
    const std::int64_t token = order.token(run.sample(i, count));
    load_input(view, {kv_head.batch, token, first_head + i % group(side)}, channels, row.data());
    for (int c = 0; c < channels; ++c) row[c] = std::isnan(row[c]) ? 0 : row[c];
  };

  Rows rows{};
  std::ranges::fill(mean, 0.0F);
  for (int i = 0; i < count; ++i) {
    load(i, rows[0]);
    for (int c = 0; c < channels; ++c) mean[c] += share * rows[0][c];
  }
  std::ranges::fill(covariance, 0.0F);
  for (int first = 0; first < count; first += kPanel) {
    const int held = std::min(count - first, kPanel);
    for (int i = 0; i < held; ++i) {
      load(first + i, rows[i]);
      for (int c = 0; c < channels; ++c) rows[i][c] -= mean[c];
    }
    add_products(rows, held, width_, covariance.data());
  }
  for (int a = 0; a < width_; ++a) {
    for (int b = 0; b <= a; ++b) covariance[b * width_ + a] = covariance[a * width_ + b] *= share;
  }
}

void Clusters::project_tokens(Side side, const detail::View& view, Place head, float scale) const {
  const Tokens& tokens = sides_[side];
  const Place kv_head{head.batch, 0, head.head / group(side)};
  const Basis own = basis(side, kv_head);
  const std::span<const float> mean_query = basis(kQueries, kv_head).mean;
  const auto channels = static_cast<int>(tokens.shape.head_dim);
  const std::int64_t start = tokens.start_of(head);
  Row row;
  for (Place at = head; at.token < tokens.shape.tokens; ++at.token) {
    if (at.token + kRowsAhead < tokens.shape.tokens) {
      prefetch_row(view, {at.batch, at.token + kRowsAhead, at.head}, channels);
    }
    load_row(view, at, channels, row.data());
    PerFeature sums{};
    float tilt = 0;
    for (int c = 0; c < channels; ++c) {
      const float centred = row[c] - own.mean[c];
      add_scaled(sums, centred, own.projection[c].data());
      tilt += centred * mean_query[c];
    }
    tokens.features[start + at.token] = bytes_of(sums);
    if (side == kKeys) tilts_[start + at.token] = tilt * scale * detail::kLog2E;
  }
}

}  // namespace fovea::cpu

// Finds the projections that give a key head's tokens their features.
//
// Keys should lie apart as (k - k')' Cq (k - k') says, where Cq is the queries' covariance. For any
// directions B, the projection Cq B / sqrt(B' Cq B) gives the part of that distance which the
// queries' variation along B explains. It then serves as the directions for the queries'
// projection, and so on in turn: a subspace iteration.
#include <algorithm>
#include <cmath>

#include "cpu/order/clusters.hpp"

namespace fovea::cpu {
namespace {

using namespace detail::clusters;

/// Refits the projection of `to`, with that of `from` as B. C is the covariance of `from`, plus
/// `lean` times the square of its mean. Returns the largest variance in B' C B.
float refit(const Basis& from, float lean, const Basis& to) {
  const std::size_t width = from.mean.size();
  std::array<PerFeature, kFeatures> square{};
  for (std::size_t a = 0; a < width; ++a) {
    PerFeature sum{};
    for (std::size_t b = 0; b < width; ++b) {
      add_scaled(sum, from.covariance[a * width + b] + lean * from.mean[a] * from.mean[b],
                 from.projection[b].data());
    }
    to.projection[a] = sum;
    for (int i = 0; i < kFeatures; ++i) add_scaled(square[i], from.projection[a][i], sum.data());
  }
  PerFeature variances;
  for (int j = 0; j < kFeatures; ++j) variances[j] = square[j][j];

  // Cholesky's elimination of B' C B, carried on through C B, leaves the projection there.
  for (int j = 0; j < kFeatures; ++j) {
    PerFeature column;
    for (int i = 0; i < kFeatures; ++i) column[i] = square[i][j];
    const float pivot = std::max(column[j], 0.0F) + kRidge * variances[j];
    const float inverse = pivot > 0 ? 1 / std::sqrt(pivot) : 0;
    const auto eliminate = [&](PerFeature& row) {
      row[j] *= inverse;
      for (int later = j + 1; later < kFeatures; ++later) {
        row[later] -= row[j] * inverse * column[later];
      }
    };
    std::ranges::for_each(square, eliminate);
    std::ranges::for_each(to.projection, eliminate);
  }
  return std::max(std::ranges::max(variances), 0.0F);
}

}  // namespace

float fit_bases(const Basis& queries, const Basis& keys) {
  for (std::uint32_t i = 0; PerFeature& row : queries.projection) {
    for (float& x : row) x = coin(i++) ? 1 : -1;
  }
  // That of the keys' widest feature, which the queries' features then share.
  float variance = 0;
  for (int round = 0; round < kBasisRounds; ++round) {
    refit(queries, kMeanQueryShare, keys);
    variance = refit(keys, 0, queries);
  }
  const float step = kFeatureRange / detail::kInt8Max * std::sqrt(variance);
  for (const Basis& side : {queries, keys}) {
    for (PerFeature& row : side.projection) {
      for (float& x : row) x /= step;
    }
  }
  return step;
}

}  // namespace fovea::cpu

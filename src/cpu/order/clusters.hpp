// What ordering tokens by content keeps in the workspace, and its stages. core/sparse/clusters.hpp
// has the outline.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/engine.hpp"
#include "cpu/prepare/slots.hpp"
#include "cpu/rows.hpp"

namespace fovea::cpu {

using detail::clusters::kFeatures;

/// A token's place among the others. The numbers are bytes, in words that multiply fast.
using Features = std::array<std::int16_t, kFeatures>;
/// A row of a matrix with a column for each feature.
using PerFeature = std::array<float, kFeatures>;

inline void add_scaled(PerFeature& sum, float factor, const float* row) {
#pragma omp simd
  for (int i = 0; i < kFeatures; ++i) sum[i] += factor * row[i];
}

/// How one key head's queries, or its keys, come by their features. Channels are padded with zeros
/// to a multiple of `kFeatures`.
struct Basis {
  /// Of the samples; the covariance is [channel][channel].
  std::span<float> mean, covariance;
  /// [channel]: takes a token, less the mean, to its features.
  std::span<PerFeature> projection;
};

/// Fills the projections from the moments. Returns the score that one step of a feature stands for,
/// before the softmax scale.
float fit_bases(const Basis& queries, const Basis& keys);

/// Orders the tokens in `root`, down to blocks. `spare` has a word for each slot.
void cut_tree(detail::Segment root, const Features* features, std::int32_t* order,
              std::uint64_t* spare);

class Clusters {
 public:
  enum Side : std::uint8_t { kQueries, kKeys };

  /// Unless the order is by content it takes no bytes. With a null buffer only those mean anything.
  Clusters(const detail::Problem& problem, void* buffer);
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Fills all that follows.
  void compute(const detail::Task& task) const;

  [[nodiscard]] Slots slots(Side side) const {
    return {sides_[side].order, sides_[side].shape.heads, sides_[side].slots};
  }
  /// Queries have the keys' sinks and padding if they are as many.
  [[nodiscard]] detail::Parts parts(Side side, std::int64_t batch) const {
    const auto tokens = static_cast<int>(sides_[side].shape.tokens);
    return tokens == parts_[batch].tokens ? parts_[batch] : detail::Parts{0, tokens, tokens};
  }
  /// [key head][slot]: what each present key weighs in its block's summary. Null without clusters.
  [[nodiscard]] const float* weights() const { return weights_; }
  /// For each key block, in log2 units: what its summary's score gains in the softmax; and in the
  /// ranking.
  [[nodiscard]] Biases* biases(std::int64_t batch, std::int64_t kv_head) const {
    return biases_ + sides_[kKeys].flat(batch, kv_head) * proxy_blocks_;
  }
  [[nodiscard]] float* worths(std::int64_t batch, std::int64_t kv_head) const {
    return worths_ + sides_[kKeys].flat(batch, kv_head) * proxy_blocks_ * kBlock;
  }

 private:
  /// The arrays are [head][slots], with heads counted over batch entries.
  struct Tokens {
    detail::Shape shape;
    /// In whole blocks.
    std::int64_t slots = 0;
    Features* features = nullptr;
    std::int32_t* order = nullptr;
    std::uint64_t* spare = nullptr;

    [[nodiscard]] std::int64_t flat(std::int64_t batch, std::int64_t head) const {
      return batch * shape.heads + head;
    }
    [[nodiscard]] std::int64_t start_of(Place head) const {
      return flat(head.batch, head.head) * slots;
    }
  };

  [[nodiscard]] std::int64_t group(Side side) const {
    return sides_[side].shape.heads / sides_[kKeys].shape.heads;
  }
  [[nodiscard]] Basis basis(Side side, Place kv_head) const;
  /// Fills a batch entry's parts, and starts the orders of all its heads.
  void sort_into_parts(const detail::Task& task, std::int64_t batch) const;
  void sample_moments(Side side, const detail::View& view, Place kv_head) const;
  /// Fills a head's features, and the keys' tilts.
  void project_tokens(Side side, const detail::View& view, Place head, float scale) const;
  /// Fills a head's weights, biases and worths.
  void tilt_blocks(Place kv_head, float scale) const;

  std::array<Tokens, 2> sides_;
  int width_ = 0;
  std::int64_t proxy_blocks_ = 0;
  detail::Parts* parts_ = nullptr;
  /// For each key head and side, the arrays of a `Basis`.
  float *means_ = nullptr, *covariances_ = nullptr;
  PerFeature* projections_ = nullptr;
  /// [key head]: what `fit_bases` returns.
  float* steps_ = nullptr;
  /// [key head][token]: the mean query's score, in log2 units.
  float* tilts_ = nullptr;
  float *weights_ = nullptr, *worths_ = nullptr;
  Biases* biases_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace fovea::cpu

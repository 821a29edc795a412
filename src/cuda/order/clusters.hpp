// What ordering tokens by content keeps in device memory, and its stages. core/sparse/clusters.hpp
// has the outline. A "head" runs over batch entries too.
#pragma once

#include <cuda_runtime_api.h>

#include "core/sparse/clusters.hpp"
#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// The queries or the keys.
struct ClusterSide {
  int tokens = 0, heads = 0;
  /// [batch] and [batch][slot], before any cut. Both are null without sinks and padding.
  detail::Parts* parts = nullptr;
  int* first_order = nullptr;
  /// [head][token][kFeatures]
  std::int8_t* features = nullptr;
  /// [head][slot]: the token in each slot; and as much room again, for a cut.
  int* order = nullptr;
  std::uint32_t* spare = nullptr;

  /// In these arrays, each head has whole blocks.
  [[nodiscard]] FOVEA_HOST_DEVICE std::int64_t start_of(std::int64_t head) const {
    return head * detail::round_up(tokens, kBlock);
  }
  [[nodiscard]] FOVEA_HOST_DEVICE detail::Parts parts_of(int batch) const {
    return parts != nullptr ? parts[batch] : detail::Parts{0, tokens, tokens};
  }
  [[nodiscard]] FOVEA_HOST_DEVICE int first_token(int batch, int slot) const {
    return first_order != nullptr ? first_order[start_of(batch) + slot] : slot;
  }
  [[nodiscard]] SlotOrder slots() const {
    return {.tokens = order, .batch_stride = start_of(heads), .head_stride = start_of(1)};
  }
};

class Carver;

struct Clusters {
  static constexpr int kQueries = 0, kKeys = 1;
  /// The rows of a projection: the features, then the mean query, then zeros up to a whole MMA.
  static constexpr int kRows = detail::clusters::kFeatures + 8;

  ClusterSide sides[2];
  int batch = 0;
  /// [key head][side][channel], and [key head][side][channel][channel], of the samples.
  float *means = nullptr, *covariances = nullptr;
  /// [key head][side][kRows][channel], in the inputs' type. A row's largest entry is 1, which keeps
  /// it in fp16's range, and a token's feature is its product with the row times `x`, plus `y`.
  void* projections = nullptr;
  float2* terms = nullptr;
  /// [key head]: the score that one step of a feature stands for, before the softmax scale.
  float* steps = nullptr;
  /// [key head][token]: the mean query's score, in log2 units.
  float* tilts = nullptr;
  /// [key head][slot]: each key's share of its block's summary.
  float* shares = nullptr;
  /// [key head][block], in whole blocks of blocks and in log2 units: what a summary's score gains
  /// in the softmax; and in the ranking.
  float *biases = nullptr, *worths = nullptr;
};

Clusters carve_clusters(const detail::Problem& problem, Carver& carver);

/// Runs the stages below, in turn. `spans` may be null; in slots, the keys' padding is a length.
void order_by_content(const Clusters& clusters, const detail::Task& task, KeySpan* spans,
                      cudaStream_t stream);

/// Fills the keys' parts and first order, which queries of the same length share, and the spans.
void sort_into_parts(const Clusters& clusters, const detail::SinkRanges& sinks,
                     const detail::PrepareArgs& args, KeySpan* spans, cudaStream_t stream);
/// Fills the means and covariances.
void sample_moments(const Clusters& clusters, const detail::Problem& problem, const detail::View& q,
                    const detail::View& k, cudaStream_t stream);
/// Fills the projections, terms and steps.
void fit_basis(const Clusters& clusters, const KvFormat& format, cudaStream_t stream);
/// Fills the features and tilts, and starts each head's order.
void project_tokens(const Clusters& clusters, const detail::Problem& problem, const detail::View& q,
                    const detail::View& k, cudaStream_t stream);
/// Finishes the orders.
void cut_tree(const Clusters& clusters, cudaStream_t stream);
/// Fills the shares, biases and worths.
void tilt_blocks(const Clusters& clusters, float scale, cudaStream_t stream);

}  // namespace fovea::cuda

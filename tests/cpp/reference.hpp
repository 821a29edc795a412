// Attention in float64, straight from its definition, and the errors of a result against it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "arrays.hpp"

namespace fovea::test {

/// Row-major: the output as [B,Sq,H,D] whatever the layout, and the LSE as [B,H,Sq].
struct Reference {
  std::vector<double> out, lse;
};

inline Tensor as_nhd(const Tensor& tensor, Layout layout) {
  return layout == Layout::kNHD ? tensor : swap_layout(tensor);
}

/// What a mask adds to the score at [batch, head, query, key].
inline double mask_term(const std::optional<Tensor>& mask, const Index& at) {
  if (!mask) return 0;
  Index own{};
  for (int axis = 0; axis < mask->rank; ++axis) {
    own[axis] = mask->shape[axis] == 1 ? 0 : at[axis + Tensor::kMaxRank - mask->rank];
  }
  const double value = load(*mask, own);
  if (mask->dtype != DType::kBool) return value;
  return value != 0 ? 0 : -kInf;
}

/// Whether a query sees the key that lies `offset` after its own position.
inline bool is_visible(std::int64_t offset, const Options& options) {
  const auto [left, right] = options.window;
  return (!options.causal || offset <= 0) && (left < 0 || -offset <= left) &&
         (right < 0 || offset <= right);
}

/// Adds softmax(scores and the sink) times the value rows to `out`, and returns the LSE.
inline double weigh_values(const std::vector<double>& scores, double sink, const double* v,
                           std::int64_t v_stride, std::span<double> out) {
  const double top = std::max(sink, scores.empty() ? -kInf : std::ranges::max(scores));
  if (top == -kInf) return top;
  double sum = std::exp(sink - top);
  for (const double score : scores) sum += std::exp(score - top);
  for (std::int64_t j = 0; j < std::ssize(scores); ++j) {
    if (scores[j] == -kInf) continue;
    const double weight = std::exp(scores[j] - top) / sum;
    for (std::int64_t d = 0; d < std::ssize(out); ++d) out[d] += weight * v[j * v_stride + d];
  }
  return top + std::log(sum);
}

inline Reference reference(const Inputs& inputs, const Options& options = {}) {
  const Index q_shape = as_nhd(inputs.q, options.layout).shape;
  const Index k_shape = as_nhd(inputs.k, options.layout).shape;
  const std::int64_t queries = q_shape[1], heads = q_shape[2], dim = q_shape[3];
  const std::int64_t keys = k_shape[1], kv_heads = k_shape[2];
  const std::vector<double> q = values(as_nhd(inputs.q, options.layout));
  const std::vector<double> k = values(as_nhd(inputs.k, options.layout));
  const std::vector<double> v = values(as_nhd(inputs.v, options.layout));
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(dim)));

  Reference result{std::vector<double>(q.size()), std::vector<double>(q.size() / dim)};
  for (std::int64_t row = 0; row < std::ssize(result.lse); ++row) {
    const std::int64_t b = row / (heads * queries), h = row / queries % heads, i = row % queries;
    const std::int64_t q_at = ((b * queries + i) * heads + h) * dim;
    const std::int64_t k_at = (b * keys * kv_heads + h / (heads / kv_heads)) * dim;
    const std::int64_t seen = inputs.kv_lengths ? std::lround(load(*inputs.kv_lengths, {b})) : keys;

    std::vector<double> scores(seen, -kInf);
    for (std::int64_t j = 0; j < seen; ++j) {
      if (!is_visible(j - (i + seen - queries), options)) continue;
      double dot = 0;
      for (std::int64_t d = 0; d < dim; ++d) dot += q[q_at + d] * k[k_at + j * kv_heads * dim + d];
      const double term = mask_term(inputs.mask, {b, h, i, j});
      const double cap = options.softcap.value_or(0);
      const double score = cap > 0 ? cap * std::tanh(scale * dot / cap) : scale * dot;
      scores[j] = term == -kInf ? term : score + term;
    }
    const double sink = inputs.sinks ? load(*inputs.sinks, {h}) : -kInf;
    result.lse[row] = weigh_values(scores, sink, seen == 0 ? nullptr : &v[k_at], kv_heads * dim,
                                   std::span(result.out).subspan(q_at, dim));
  }
  return result;
}

/// |got - wanted| / |wanted| in the Euclidean norm; infinite if `got` holds a NaN.
inline double relative_error(std::span<const double> got, std::span<const double> wanted) {
  double error = 0, norm = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    norm += wanted[i] * wanted[i];
  }
  if (std::isnan(error)) return kInf;
  return error == 0 ? 0 : std::sqrt(error / norm);
}

/// Bounds on the output's relative error, overall and in its worst row, and on the LSE's absolute
/// error.
struct Bounds {
  double overall, row, lse;
};
constexpr Bounds kExactBounds{.overall = 0.005, .row = 0.02, .lse = 0.01};
constexpr Bounds k8BitBounds{.overall = 0.055, .row = 0.2, .lse = 0.2};

inline testing::AssertionResult matches(const Outputs& got, const Reference& wanted, Bounds bounds,
                                        Layout layout = Layout::kNHD) {
  const std::vector<double> out = values(as_nhd(got.out, layout));
  if (out.size() != wanted.out.size()) return testing::AssertionFailure() << "sizes differ";
  if (const double error = relative_error(out, wanted.out); error > bounds.overall) {
    return testing::AssertionFailure() << "the output's error is " << error;
  }
  const auto dim = static_cast<std::size_t>(got.out.shape[3]);
  for (std::size_t at = 0; at < out.size(); at += dim) {
    const double error =
        relative_error(std::span(out).subspan(at, dim), std::span(wanted.out).subspan(at, dim));
    if (error > bounds.row) {
      return testing::AssertionFailure() << "row " << at / dim << " has error " << error;
    }
  }
  const std::vector<double> lse = got.lse ? values(*got.lse) : wanted.lse;
  for (std::size_t row = 0; row < lse.size(); ++row) {
    if (lse[row] == wanted.lse[row] || std::abs(lse[row] - wanted.lse[row]) <= bounds.lse) continue;
    return testing::AssertionFailure()
           << "LSE " << row << " is " << lse[row] << ", not " << wanted.lse[row];
  }
  return testing::AssertionSuccess();
}

/// Runs a whole call and compares it with the reference, within the bounds of its mode.
inline testing::AssertionResult call_matches(const Inputs& inputs, const Options& options = {}) {
  Pool pool;
  return matches(pool.run(inputs, options), reference(inputs, options),
                 options.quant ? k8BitBounds : kExactBounds, options.layout);
}

}  // namespace fovea::test

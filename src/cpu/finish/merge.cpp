// Merges results over disjoint key sets, each weighted by its share of the denominator.
#include "cpu/rows.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

void merge_query(std::span<const detail::Result> parts, Place query, int channels,
                 const detail::Result& merged) {
  const auto lse_of = [query](const detail::Result& result) -> float& {
    return result.lse.at(query.batch, query.token, query.head);
  };
  float top = detail::kNoScore;
  for (const detail::Result& part : parts) top = std::max(top, lse_of(part));

  Row total;
  std::fill_n(total.begin(), channels, 0.0F);
  Row row;
  float sum = 0;
  for (const detail::Result& part : parts) {
    if (lse_of(part) == -kInfinity) continue;
    const float weight = std::exp(lse_of(part) - top);
    load_row(part.out, query, channels, row.data());
    for (int c = 0; c < channels; ++c) total[c] += weight * row[c];
    sum += weight;
  }
  if (sum == 0) return fill_result(merged, query, channels, 0, -kInfinity);

  for (int c = 0; c < channels; ++c) total[c] /= sum;
  store_row(merged.out, query, channels, total.data());
  if (merged.lse.data != nullptr) lse_of(merged) = top + std::log(sum);
}

}  // namespace

void merge_parts(std::span<const detail::Result> parts, const detail::Shape& shape,
                 const detail::Result& merged) {
  const std::int64_t queries = shape.batch * shape.tokens * shape.heads;
#pragma omp parallel for if (queries * shape.head_dim >= kLeastSharedWork)
  for (std::int64_t index = 0; index < queries; ++index) {
    const Place query{.batch = index / shape.heads / shape.tokens,
                      .token = index / shape.heads % shape.tokens,
                      .head = index % shape.heads};
    merge_query(parts, query, static_cast<int>(shape.head_dim), merged);
  }
}

}  // namespace fovea::cpu

#include "cpu/route/routers.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

namespace fovea::cpu {
namespace {

bool read_bsr_row(const detail::PatternView& pattern, std::int64_t offset, Route route) {
  const auto* offsets = static_cast<const std::int32_t*>(pattern.data) + offset;
  const std::int64_t begin = offsets[0];
  const std::int64_t end = offsets[pattern.row_stride];
  if (begin < 0 || end < begin || end > pattern.index_count) return false;
  std::int64_t last = -1;
  for (std::int64_t at = begin; at < end; ++at) {
    const std::int64_t block = pattern.indices[at * pattern.index_stride];
    if (block <= last || block >= std::ssize(route)) return false;
    route[block] = 1;
    last = block;
  }
  return true;
}

/// The product of `query` with each block's mean key, times `factor`.
void score_blocks(const TileJob& job, const BlockMeans& means, const Row& query, float factor,
                  std::span<float> scores) {
  const float* key = means.keys(job.first.batch, job.kv_head);
  for (float& score : scores) {
    std::array<Quad, kPanel / 4> sums{};
    for (int c = 0; c < means.width();) {
      for (Quad& sum : sums) {
        sum += load_quad(&query[c]) * load_quad(key + c);
        c += 4;
      }
    }
    const Quad sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    score = ((sum[0] + sum[1]) + (sum[2] + sum[3])) * factor;
    key += means.width();
  }
}

}  // namespace

bool route_pattern(const TileJob& job, const detail::PatternView& pattern, Route route) {
  const std::int64_t offset = pattern.row_offset(job.first.batch, job.first.head,
                                                 job.first.token / job.problem.sparse.block_size);
  if (pattern.format == PatternFormat::kBsr) {
    std::ranges::fill(route, 0);
    const bool valid = read_bsr_row(pattern, offset, route);
    if (!valid) std::ranges::fill(route, 0);
    return valid;
  }
  const auto* flags = static_cast<const std::uint8_t*>(pattern.data);
  const auto* words = static_cast<const std::uint32_t*>(pattern.data);
  for (int block = 0; block < std::ssize(route); ++block) {
    const bool exact =
        pattern.format == PatternFormat::kMask
            ? flags[offset + block * pattern.column_stride] != 0
            : ((words[offset + block / 32 * pattern.column_stride] >> (block % 32)) & 1) != 0;
    route[block] = exact ? 1 : 0;
  }
  return true;
}

void route_vsa(const TileJob& job, const BlockMeans& means, float* scores, float* spare,
               Route route) {
  const auto tiles = static_cast<int>(route.size());
  const int kept = job.problem.sparse.kept_tiles;
  score_blocks(job, means, mean_query(job, job.args.q.dtype),
               1 / std::sqrt(static_cast<float>(job.head_dim())), {scores, route.size()});
  // NaN ranks first, so that it shows in the result.
  const auto rank = [](float score) { return std::isnan(score) ? kInfinity : score; };
  std::transform(scores, scores + tiles, spare, rank);
  std::nth_element(spare, spare + kept - 1, spare + tiles, std::greater{});
  const float least = spare[kept - 1];
  auto ties = std::count(spare, spare + kept, least);
  for (int tile = 0; tile < tiles; ++tile) {
    const float score = rank(scores[tile]);
    route[tile] = score > least || (score == least && ties-- > 0) ? 1 : 0;
  }
}

Row coarse_attention(const TileJob& job, const BlockMeans& means, std::span<const float> scores) {
  const float top = std::ranges::max(scores);
  const float* value = means.values(job.first.batch, job.kv_head);
  const int width = means.width();
  Row total{};
  float sum = 0;
  for (const float score : scores) {
    const float weight = std::exp(score - top);
    for (int c = 0; c < width; ++c) total[c] += weight * value[c];
    sum += weight;
    value += width;
  }
  for (int c = 0; c < width; ++c) total[c] /= sum;
  return total;
}

void route_sol(const TileJob& job, const BlockMeans& means, float* scores, Route route) {
  const detail::Sparsity& sparse = job.problem.sparse;
  const auto blocks = static_cast<int>(route.size());
  const float factor = job.problem.scale * detail::kLog2E;
  const Row query = mean_query(job, DType::kFloat32);
  score_blocks(job, means, query, factor, {scores, route.size()});

  // Until the last loop, the route flags the blocks that have keys.
  for (int block = 0; block < blocks; ++block) {
    const Biases& biases = job.biases()[block];
    route[block] = biases[0] != -kInfinity || present_keys(biases) > 0 ? 1 : 0;
  }
  const auto count = static_cast<double>(std::max<std::int64_t>(std::ranges::count(route, 1), 1));
  const auto mean_of = [&](auto term) {
    double sum = 0;
    for (int block = 0; block < blocks; ++block) sum += route[block] != 0 ? term(scores[block]) : 0;
    return sum / count;
  };
  const double mean = mean_of([](double score) { return score; });
  double variance = 0;
  if (sparse.threshold == SolThreshold::kExact) {
    // The variance of the scores is the quadratic form of the keys' covariance, without the matrix.
    variance = mean_of([mean](double score) { return (score - mean) * (score - mean); });
  } else {
    const float* variances = means.variances(job.first.batch, job.kv_head);
    for (int c = 0; c < job.head_dim(); ++c) {
      const double scaled = double{query[c]} * factor;
      variance += scaled * scaled * variances[c];
    }
  }
  const double threshold = mean + sparse.tau * std::sqrt(variance + detail::kSolEpsilon);
  const auto own = static_cast<int>(job.first.token / kBlock);
  for (int block = 0; block < blocks; ++block) {
    // A NaN, such as a padding query may hold, keeps the block.
    if (scores[block] <= threshold && !sparse.always_exact(own, block)) route[block] = 0;
  }
}

}  // namespace fovea::cpu

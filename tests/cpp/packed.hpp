// Requests that a test holds one by one, and the same requests packed or paged.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "reference.hpp"

namespace fovea::test {

/// [1,S,H,D] as [S,H,D], or an LSE of [1,H,S] as [H,S].
inline Tensor without_batch(Tensor tensor) {
  std::shift_left(tensor.shape.begin(), tensor.shape.end(), 1);
  std::shift_left(tensor.strides.begin(), tensor.strides.end(), 1);
  --tensor.rank;
  return tensor;
}

/// Lengths are ragged, and include requests with no queries, no keys, and fewer keys than queries.
/// Rows of Q before and after the requests, and unused slots of the cache, hold NaN.
class Batch {
 public:
  static constexpr std::int64_t kRequests = 5, kHeads = 4, kKvHeads = 2, kDim = 24;
  static constexpr std::int64_t kTokens = 214, kMostQueries = 130, kMostKeys = 200;
  static constexpr std::array kQueryOffsets{2, 132, 132, 133, 140, 210};
  static constexpr std::array kKeyOffsets{0, 200, 264, 297, 297, 314};

  explicit Batch(DType q_type = DType::kFloat16, DType kv_type = DType::kFloat16)
      : q_(pool.normal(q_type, {1, kTokens, kHeads, kDim})),
        k_(pool.normal(kv_type, {1, kKeyOffsets.back(), kKvHeads, kDim})),
        v_(pool.normal(kv_type, {1, kKeyOffsets.back(), kKvHeads, kDim})) {
    for (const Tensor& rows : padding(q_, 1)) fill(rows, [](const Index&) { return kNan; });
  }

  Inputs packed() {
    return {.q = without_batch(q_),
            .k = without_batch(k_),
            .v = without_batch(v_),
            .requests = Requests{list(kQueryOffsets), kMostQueries, kMostKeys, list(kKeyOffsets)}};
  }

  /// Pages are dealt out backwards. With `apart`, K and V share one pool and have a table each.
  Inputs paged(std::int64_t page_size = 16, bool apart = false) {
    const std::int64_t columns = kMostKeys / page_size + 2, halves = apart ? 2 : 1;
    std::int64_t pages = kRequests * halves * columns;
    const Tensor k = pool.tensor(k_.dtype, {pages, page_size, kKvHeads, kDim});
    const Tensor v = apart ? k : pool.tensor(k_.dtype, {pages, page_size, kKvHeads, kDim});
    Tensor table =
        fill(pool.tensor(DType::kInt32, {kRequests, halves, columns}),
             [&](const Index& i) { return i[2] * page_size < keys(i[0]) ? --pages : -9; });
    for (std::int64_t b = 0; b < kRequests; ++b) {
      const Inputs own = request(b);
      for_each_index(own.k, [&](const Index& i) {
        const auto slot = [&](std::int64_t half) {
          return Index{std::lround(load(table, {b, half, i[1] / page_size})), i[1] % page_size,
                       i[2], i[3]};
        };
        store(k, slot(0), load(own.k, i));
        store(v, slot(halves - 1), load(own.v, i));
      });
    }
    if (!apart) table = Tensor::contiguous(table.data, DType::kInt32, {kRequests, columns});
    const Tensor lengths =
        fill(pool.tensor(DType::kInt32, {kRequests}), [](const Index& i) { return keys(i[0]); });
    return {.q = without_batch(q_),
            .k = k,
            .v = v,
            .kv_lengths = lengths,
            .requests = Requests{list(kQueryOffsets), kMostQueries, kMostKeys, {}, Pages{table}}};
  }

  /// The results keep a batch axis of 1.
  Outputs run(const Inputs& inputs, const Options& options = {}, DType dtype = DType::kFloat32) {
    const Plan planned = plan(inputs, options);
    const Outputs result = pool.outputs(q_, dtype);
    attention(planned, inputs, {without_batch(result.out), without_batch(lse_of(result))},
              pool.buffer(planned.workspace_bytes()));
    return result;
  }

  /// Request b as a dense call.
  [[nodiscard]] Inputs request(std::int64_t b) const {
    return {slice(q_, 1, kQueryOffsets.at(b), kQueryOffsets.at(b + 1)),
            slice(k_, 1, kKeyOffsets.at(b), kKeyOffsets.at(b + 1)),
            slice(v_, 1, kKeyOffsets.at(b), kKeyOffsets.at(b + 1))};
  }

  static Outputs rows(const Outputs& result, std::int64_t b) {
    return {slice(result.out, 1, kQueryOffsets.at(b), kQueryOffsets.at(b + 1)),
            slice(lse_of(result), 2, kQueryOffsets.at(b), kQueryOffsets.at(b + 1))};
  }

  /// The tokens that belong to no request.
  static std::array<Tensor, 2> padding(const Tensor& tensor, int axis) {
    return {slice(tensor, axis, 0, kQueryOffsets.front()),
            slice(tensor, axis, kQueryOffsets.back(), kTokens)};
  }

  static Tensor lse_of(const Outputs& result) { return result.lse.value_or(Tensor{}); }

  Pool pool;

 private:
  static int keys(std::int64_t b) { return kKeyOffsets.at(b + 1) - kKeyOffsets.at(b); }
  Tensor list(const std::array<int, kRequests + 1>& entries) {
    return pool.lengths({entries.begin(), entries.end()});
  }

  Tensor q_, k_, v_;
};

inline Requests& requests_of(Inputs& inputs) {
  if (!inputs.requests) throw std::logic_error("the call is not packed");
  return *inputs.requests;
}

inline Pages& pages_of(Inputs& inputs) {
  std::optional<Pages>& pages = requests_of(inputs).pages;
  if (!pages) throw std::logic_error("the call is not paged");
  return *pages;
}

}  // namespace fovea::test

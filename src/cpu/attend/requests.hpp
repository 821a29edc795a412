// Which rows of Q each batch entry owns, and what becomes of the others.
#pragma once

#include "cpu/rows.hpp"

namespace fovea::cpu {

struct QuerySpan {
  std::int64_t origin, count;
};

/// A request with more queries than the plan allows owns none.
inline QuerySpan queries_of(const detail::Problem& problem, const detail::AttendArgs& args,
                            std::int64_t batch) {
  if (!problem.sequences.ragged()) return {0, problem.q.tokens};
  const std::int64_t origin = args.q_offsets.at(batch);
  const std::int64_t count = args.q_offsets.at(batch + 1) - origin;
  return {origin, count <= problem.q.tokens ? count : 0};
}

/// Writes the rows of a packed call that no tile will: zeros outside the requests, and NaN for one
/// that is too long. Returns false if the offsets are malformed, and every row is therefore NaN.
inline bool fill_unowned_rows(const detail::Problem& problem, const detail::AttendArgs& args) {
  if (!problem.sequences.ragged()) return true;
  const detail::OffsetsView& offsets = args.q_offsets;
  const detail::Shape& q = problem.q;
  const std::int64_t tokens = problem.sequences.query_tokens;
  const auto fill = [&](std::int64_t first, std::int64_t end, float out, float lse) {
    for (std::int64_t row = first * q.heads; row < end * q.heads; ++row) {
      fill_result(args.result, {0, row / q.heads, row % q.heads}, static_cast<int>(q.head_dim), out,
                  lse);
    }
  };

  bool ascend = offsets.at(0) >= 0 && offsets.at(q.batch) <= tokens;
  for (std::int64_t i = 0; i < q.batch; ++i) ascend = ascend && offsets.at(i) <= offsets.at(i + 1);
  if (!ascend) {
    fill(0, tokens, kNaN, kNaN);
    return false;
  }
  fill(0, offsets.at(0), 0, -kInfinity);
  fill(offsets.at(q.batch), tokens, 0, -kInfinity);
  for (std::int64_t i = 0; i < q.batch; ++i) {
    if (queries_of(problem, args, i).count == 0) fill(offsets.at(i), offsets.at(i + 1), kNaN, kNaN);
  }
  return true;
}

}  // namespace fovea::cpu

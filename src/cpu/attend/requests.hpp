// Which rows of Q each batch entry owns, and what becomes of the others.
#pragma once

#include "cpu/rows.hpp"

namespace fovea::cpu {

struct QuerySpan {
  std::int64_t origin, count;
};

/// Whether a request has more queries than the plan allows.
inline bool is_too_long(const detail::Problem& problem, const detail::AttendArgs& args,
                        std::int64_t batch) {
  return problem.sequences.ragged() &&
         args.q_offsets.at(batch + 1) - args.q_offsets.at(batch) > problem.q.tokens;
}

/// Whether the offsets of so many `requests` ascend within the `tokens`.
inline bool ascend(const detail::OffsetsView& offsets, std::int64_t requests, std::int64_t tokens) {
  for (std::int64_t i = 0; i < requests; ++i) {
    if (offsets.at(i) > offsets.at(i + 1)) return false;
  }
  return offsets.at(0) >= 0 && offsets.at(requests) <= tokens;
}

/// A request that is too long owns none.
inline QuerySpan queries_of(const detail::Problem& problem, const detail::AttendArgs& args,
                            std::int64_t batch) {
  if (!problem.sequences.ragged()) return {0, problem.q.tokens};
  const std::int64_t origin = args.q_offsets.at(batch);
  return {origin, is_too_long(problem, args, batch) ? 0 : args.q_offsets.at(batch + 1) - origin};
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

  if (!ascend(offsets, q.batch, tokens)) {
    fill(0, tokens, kNaN, kNaN);
    return false;
  }
  fill(0, offsets.at(0), 0, -kInfinity);
  fill(offsets.at(q.batch), tokens, 0, -kInfinity);
  for (std::int64_t i = 0; i < q.batch; ++i) {
    if (is_too_long(problem, args, i)) fill(offsets.at(i), offsets.at(i + 1), kNaN, kNaN);
  }
  return true;
}

}  // namespace fovea::cpu

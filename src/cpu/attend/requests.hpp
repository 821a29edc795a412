// Which rows of Q each batch entry owns, and what becomes of the others.
#pragma once

#include <cstdint>

#include "core/engine.hpp"

namespace fovea::cpu {

struct QuerySpan {
  std::int64_t origin, count;
};

/// A request with more queries than the plan allows owns none.
QuerySpan queries_of(const detail::Problem& problem, const detail::AttendArgs& args,
                     std::int64_t batch);

/// Writes the rows of a packed call that no tile will: zeros outside the requests, and NaN for one
/// that is too long. Returns false if the offsets are malformed, and every row is therefore NaN.
bool fill_unowned_rows(const detail::Problem& problem, const detail::AttendArgs& args);

}  // namespace fovea::cpu

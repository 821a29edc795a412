// Running a call in passes over its heads, which use one workspace in turn.
#pragma once

#include "core/call.hpp"

namespace fovea::detail {

/// In how many passes `attention` computes a problem: 1 or 2.
int count_passes(const Problem& whole);

/// What each of them computes.
Problem problem_of_pass(const Engine& engine, Problem whole, int passes);

/// The call with only that pass's heads of every tensor.
Call heads_of_pass(Call call, int pass, int passes);

}  // namespace fovea::detail

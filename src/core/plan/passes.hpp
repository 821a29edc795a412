// Running a call in passes over its heads, which use one workspace in turn.
#pragma once

#include "core/engine.hpp"

namespace fovea::detail {

/// What one pass of `attention` computes: all the heads, or half of them.
Problem plan_pass(const Engine& engine, const Problem& whole);

/// Moves a pass's arguments on to the heads of the next.
void advance(const Problem& pass, PrepareArgs& keys, AttendArgs& args, SparseArgs& sparse);

}  // namespace fovea::detail

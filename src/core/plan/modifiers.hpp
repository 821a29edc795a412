// The options that change scores or hide keys: the scale, causality, a window, a softcap and sinks.
#pragma once

#include "core/engine.hpp"
#include "fovea/attention.hpp"

namespace fovea::detail {

/// Checks them against the shapes in `problem`, and records them there.
void plan_modifiers(Problem& problem, const Inputs& inputs, const Options& options);

/// Whether a query's position decides which keys it sees.
constexpr bool hides_by_position(const Problem& problem) {
  return problem.causal || problem.window != Window{};
}

}  // namespace fovea::detail

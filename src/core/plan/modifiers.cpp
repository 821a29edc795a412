// The options that change scores or hide keys: the scale, causality, a window, a softcap and sinks.
#include "core/plan/plan.hpp"

namespace fovea::detail {
namespace {

/// Within these, a softcap and its reciprocal stay normal numbers in log2 units.
constexpr double kLeastSoftcap = 1e-30, kLargestSoftcap = 1e30;

float resolve_softcap(std::optional<double> softcap) {
  if (!softcap) return 0;
  if (std::isnan(*softcap) || *softcap < kLeastSoftcap || *softcap > kLargestSoftcap) {
    fail("softcap is ", *softcap, "; expected a positive number from ", kLeastSoftcap, " to ",
         kLargestSoftcap, ", or none");
  }
  return static_cast<float>(*softcap);
}

void resolve_window(Problem& problem, const Options& options) {
  Window window = options.window;
  if (window.left < Window::kUnlimited || window.right < Window::kUnlimited) {
    fail("window is ", window, "; each side must be at least 0, or -1 for no limit");
  }
  // The last query has the most keys before it, and the first has the most after it.
  if (window.left >= problem.kv.tokens - 1) window.left = Window::kUnlimited;
  if (window.right >= problem.q.tokens - 1) window.right = Window::kUnlimited;
  problem.causal = options.causal || window.right == 0;
  if (problem.causal) window.right = Window::kUnlimited;
  problem.window = window;
}

}  // namespace

void plan_modifiers(Problem& problem, const Inputs& inputs, const Options& options) {
  const auto head_dim = static_cast<double>(problem.q.head_dim);
  problem.scale = finite_float({"scale"}, options.scale ? *options.scale : 1 / std::sqrt(head_dim));
  problem.softcap = resolve_softcap(options.softcap);
  resolve_window(problem, options);
  check_array({"sinks"}, inputs.sinks, DType::kFloat32, "[query heads]", {problem.q.heads},
              place_of(inputs));
}

}  // namespace fovea::detail

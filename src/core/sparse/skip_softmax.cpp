// Skip-softmax has no router: the loop's rows vote on each tile once they have its scores.
#include <limits>

#include "core/plan/plan.hpp"
#include "core/sparse/methods.hpp"

namespace fovea::detail {

Sparsity declare(const SkipSoftmax& skip) {
  if (!std::isfinite(skip.threshold_scale_factor)) {
    fail("threshold_scale_factor is ", skip.threshold_scale_factor,
         "; it must be finite, and 0 skips nothing");
  }
  return {.name = "SkipSoftmax", .suffix = "_skip_softmax", .walk = Sparsity::Walk::kVoted};
}

void fit(const SkipSoftmax& skip, const Planner& planner, Sparsity& needs) {
  planner.check_key_mask_only();
  planner.check_no_cap();
  if (hides_by_position(planner.problem)) {
    planner.check_no_rounded_padding(planner.options.causal ? "causal SkipSoftmax"
                                                            : "SkipSoftmax in a window");
  }
  constexpr double kLargest = std::numeric_limits<float>::max();
  needs.skip_factor = static_cast<float>(std::clamp(skip.threshold_scale_factor, 0.0, kLargest));
}

}  // namespace fovea::detail

// Checks of the tensors that a plan does not see: a call's outputs, and its gradients.
#pragma once

#include "core/call.hpp"

namespace fovea::detail {

/// Checks an output, or a part to be merged, against `like`, the tensor that `place` names.
Result check_result(const Outputs& result, int part, const Tensor& like, Layout layout,
                    const Place& place);
void check_contiguous(Name name, const Tensor& tensor, DType dtype, const char* axes, Dims shape,
                      const Place& place);

/// Checks the outputs of `attention` or `attend`, and adds them to the call.
void add_outputs(const Plan& plan, const Outputs& outputs, Call& call);
/// Likewise for what a backward pass reads of the forward one's outputs.
void add_saved_outputs(const Plan& plan, Outputs outputs, Call& call);
void check_gradients(const Gradients& gradients, const Inputs& inputs, const Outputs& outputs);

}  // namespace fovea::detail

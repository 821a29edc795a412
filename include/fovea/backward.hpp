// The backward pass of `attention`: the gradients of its inputs, from those of its outputs.
//
// It covers dense attention with causality, a window, a key mask, lengths, sinks or packed
// requests, and the sparse methods that attend only along their routes, at head sizes up to 128.
// The rules of attention.hpp hold, except that equal inputs give equal bits on a GPU only with
// `Options::deterministic`.
#pragma once

#include <optional>

#include "fovea/attention.hpp"

namespace fovea {

/// The gradients of `Outputs`, with any strides, which may be 0.
struct OutputGradients {
  /// In Q's type.
  Tensor out{};
  /// fp32. Absent counts as zeros.
  std::optional<Tensor> lse{};
};

/// The gradients of `Inputs`, each with its input's shape and type. Every element is written.
/// Hidden keys, rows with no keys and packed rows outside every request get zeros.
struct InputGradients {
  Tensor q{}, k{}, v{};
  /// Only for a gate that is given, and only if they are wanted.
  std::optional<Tensor> gate{}, fine_gate{};
};

/// Plans `backward` for the inputs and options of a call of `attention`. It works in the inputs'
/// type whatever `options.quant` is. Throws NotImplementedError, naming the cause, if the call has
/// no backward kernel.
Plan plan_backward(const Inputs& inputs, const Options& options = {});

/// `outputs` is what `attention` wrote for these inputs: `out` in Q's type, or with gates `ungated`
/// in its place; `lse`; and for a sparse call `routes`. The choice of routes takes no gradient.
void backward(const Plan& plan, const Inputs& inputs, const Outputs& outputs,
              const OutputGradients& d_outputs, const InputGradients& d_inputs, Buffer workspace,
              Stream stream = {});

}  // namespace fovea

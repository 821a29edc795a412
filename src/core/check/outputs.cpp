#include "core/check/outputs.hpp"

#include "core/plan/plan.hpp"

namespace fovea::detail {
namespace {

/// Checks the type, shape and device of a tensor that goes with `like`, an input of that `owner`.
void check_like(Name name, const Tensor& tensor, Name owner, const Tensor& like) {
  const Place place{like.device, owner};
  check_typed(name, tensor, like.dtype, place);
  check_same_shape(name, tensor, like, place);
}

bool has_gates(const Inputs& inputs) { return inputs.gate || inputs.fine_gate; }

}  // namespace

Result check_result(const Outputs& result, int part, const Tensor& like, Layout layout,
                    const Place& place) {
  const Shape shape = check_activation({"out", part}, result.out, layout, place);
  check_same_shape({"out", part}, result.out, like, place);
  check_array({"lse", part}, result.lse, DType::kFloat32, "[batch, heads, queries]",
              {shape.batch, shape.heads, shape.tokens}, place);
  return {.out = view_of(result.out, layout), .lse = lse_view(result.lse)};
}

void check_contiguous(Name name, const Tensor& tensor, DType dtype, const char* axes, Dims shape,
                      const Place& place) {
  check_typed(name, tensor, dtype, place);
  check_shape(name, tensor, axes, shape);
  if (is_empty(tensor)) return;
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] > 1 && tensor.strides[axis] != stride) {
      fail(name, " has strides ", strides_of(tensor), "; it must be contiguous");
    }
  }
}

void add_outputs(const Plan& plan, const Outputs& outputs, Call& call) {
  const Inputs& inputs = call.inputs;
  if (outputs.lse && has_gates(inputs) && !outputs.ungated) {
    fail(inputs.gate ? "gate" : "fine_gate", " is given with return_lse, but a gated output is no ",
         "softmax and has no LSE; leave out one of the two");
  }
  if (inputs.requests) {
    check_packed_result(outputs, inputs);
  } else {
    check_result(outputs, -1, inputs.q, call.layout, place_of(inputs));
  }
  if (pages_of(inputs) == nullptr && outputs.out.dtype != inputs.q.dtype &&
      outputs.out.dtype != DType::kFloat32) {
    fail<TypeError>("out has dtype ", outputs.out.dtype, "; expected float32 or that of q, ",
                    inputs.q.dtype);
  }
  if (outputs.routes) {
    check_contiguous({"routes"}, *outputs.routes, DType::kInt32,
                     "[batch, heads, query blocks, ceil(key blocks / 32)]", route_bits_shape(plan),
                     place_of(inputs));
  }
  if (outputs.ungated) {
    if (!has_gates(inputs)) fail("ungated is given but there is no gate; leave it out");
    check_like({"ungated"}, *outputs.ungated, {"q"}, inputs.q);
  }
  call.out = outputs.out;
  call.lse = outputs.lse;
  call.route_bits = outputs.routes;
  call.ungated = outputs.ungated;
}

void add_saved_outputs(const Plan& plan, Outputs outputs, Call& call) {
  const auto require = [](bool present, const char* name) {
    if (!present) fail(name, " is missing; backward needs it from this call's forward pass");
  };
  require(outputs.lse.has_value(), "lse");
  require(outputs.routes || !is_sparse(plan.data().problem), "routes");
  require(outputs.ungated || !has_gates(call.inputs), "ungated");
  if (outputs.ungated) outputs.out = *outputs.ungated;
  check_like({outputs.ungated ? "ungated" : "out"}, outputs.out, {"q"}, call.inputs.q);
  add_outputs(plan, outputs, call);
  if (outputs.ungated) call.out.reset();
}

void check_gradients(const Gradients& gradients, const Inputs& inputs, const Outputs& outputs) {
  const auto check_optional = [](Name name, const std::optional<Tensor>& tensor, Name owner,
                                 const std::optional<Tensor>& like) {
    if (!tensor) return;
    if (!like) fail(name, " is given but ", owner, " is not; leave it out");
    check_like(name, *tensor, owner, *like);
  };
  const InputGradients& d = gradients.inputs;
  check_like({"d_outputs.out"}, gradients.outputs.out, {"q"}, inputs.q);
  check_optional({"d_outputs.lse"}, gradients.outputs.lse, {"lse"}, outputs.lse);
  check_like({"d_inputs.q"}, d.q, {"q"}, inputs.q);
  check_like({"d_inputs.k"}, d.k, {"k"}, inputs.k);
  check_like({"d_inputs.v"}, d.v, {"v"}, inputs.v);
  check_optional({"d_inputs.gate"}, d.gate, {"gate"}, inputs.gate);
  check_optional({"d_inputs.fine_gate"}, d.fine_gate, {"fine_gate"}, inputs.fine_gate);
}

}  // namespace fovea::detail

#include "fovea/norm_rope.hpp"

#include <algorithm>

#include "core/check/memory.hpp"
#include "core/check/tensors.hpp"
#include "core/plan/format.hpp"

namespace fovea {

using namespace detail;

namespace {

/// A weight for all heads has a head stride, and one for each head alone has none.
View weight_view(const Tensor& weight, const Shape& shape, const Place& place) {
  check_tensor({"weight"}, weight, place);
  check_float({"weight"}, weight);
  const std::int64_t size = weight.rank == 1 ? weight.shape[0] : -1;
  if (size != shape.head_dim && size != shape.heads * shape.head_dim) {
    fail("weight has shape ", shape_of(weight), "; expected [", shape.head_dim,
         "] to normalise each head, or [", shape.heads * shape.head_dim, "] for all together");
  }
  return {.data = weight.data,
          .dtype = weight.dtype,
          .head_stride = size == shape.head_dim ? 0 : shape.head_dim * weight.strides[0],
          .channel_stride = weight.strides[0]};
}

/// As many as `cos` has, if they fit a head. If not, `table_view` refuses it.
int angles_of(const Tensor& cos, const Shape& shape, const Place& place) {
  check_tensor({"cos"}, cos, place);
  const std::int64_t given = cos.rank > 0 ? shape_of(cos).back() : 0;
  return static_cast<int>(given > 0 ? std::min(given, shape.head_dim / 2) : shape.head_dim / 2);
}

View table_view(Name name, const Tensor& table, int angles, const Tensor& x, Layout layout,
                const Place& place) {
  check_tensor(name, table, place);
  check_float(name, table);
  Tensor whole = x;
  whole.shape.back() = angles;
  bool fits = table.rank > 0 && shape_of(table).back() == whole.shape.back();
  for (int axis = 0; axis < whole.rank; ++axis) {
    const int own = axis + table.rank - whole.rank;
    fits = fits && (own < 0 || table.shape[own] == 1 || table.shape[own] == whole.shape[axis]);
    whole.strides[axis] = stride_of(table, own);
  }
  if (!fits) {
    fail(name, " has shape ", shape_of(table), "; it must broadcast to ", shape_of(whole),
         ", with one angle for each pair of channels to turn");
  }
  whole.data = table.data;
  whole.dtype = table.dtype;
  return view_of(whole, layout);
}

/// `result` is the output or the gradient of `x`, and has its shape.
NormRopeArgs checked(const Tensor& x, const NormRope& how, Name name, const Tensor& result,
                     Layout layout) {
  const Place place{x.device, {"x"}};
  const Shape shape = check_activation(place.owner, x, layout, place);
  check_activation(name, result, layout, place);
  check_same_shape(name, result, x, place);
  if (shape.head_dim % 2 != 0) fail("x has head size ", shape.head_dim, "; it must be even");
  if (how.eps < 0) fail("eps is ", how.eps, "; it must be at least 0");
  if (how.cos.has_value() != how.sin.has_value()) {
    fail(how.cos ? "sin" : "cos", " is missing; give both cos and sin, or neither");
  }
  NormRopeArgs args{.shape = shape,
                    .x = view_of(x, layout),
                    .out = view_of(result, layout),
                    .angles = static_cast<int>(shape.head_dim / 2),
                    .eps = finite_float({"eps"}, how.eps),
                    .split_pairs = how.pairs == RopePairs::kSplit};
  if (how.weight) {
    args.weight = weight_view(*how.weight, shape, place);
    args.across_heads = how.weight->shape[0] != shape.head_dim;
  }
  if (how.cos && how.sin) {
    args.angles = angles_of(*how.cos, shape, place);
    args.cos = table_view({"cos"}, *how.cos, args.angles, x, layout, place);
    args.sin = table_view({"sin"}, *how.sin, args.angles, x, layout, place);
  }
  return args;
}

void check_reads(const MemoryCheck& memory, const Tensor& x, const NormRope& how) {
  memory.reads({"x"}, x);
  if (how.weight) memory.reads({"weight"}, *how.weight);
  if (how.cos) memory.reads({"cos"}, *how.cos);
  if (how.sin) memory.reads({"sin"}, *how.sin);
}

/// Enough to fill a GPU, while their shares of the weight's gradient stay small beside x.
int most_parts(const Shape& shape) {
  constexpr std::int64_t kLeastTokens = 8;
  constexpr std::int64_t kMostParts = 1024;
  const std::int64_t tokens = shape.heads == 0 ? 0 : shape.batch * shape.tokens;
  return static_cast<int>(std::min(ceil_div(tokens, kLeastTokens), kMostParts));
}

std::size_t share_bytes(const Shape& shape) {
  return static_cast<std::size_t>(most_parts(shape) * shape.heads * shape.head_dim) * sizeof(float);
}

}  // namespace

void norm_rope(const Tensor& x, const NormRope& how, const Tensor& out, Layout layout,
               Stream stream) {
  const NormRopeArgs args = checked(x, how, {"out"}, out, layout);
  MemoryCheck memory;
  memory.writes({"out"}, out);
  check_reads(memory, x, how);
  const Engine& engine = engine_for(Backend::kAuto, x.device);
  if (!is_empty(x)) engine.norm_rope(args, {x.device, stream});
}

std::size_t norm_rope_backward_bytes(const Tensor& x, Layout layout) {
  return share_bytes(check_activation({"x"}, x, layout, {x.device, {"x"}}));
}

void norm_rope_backward(const Tensor& x, const NormRope& how, const Tensor& out_grad,
                        const NormRopeGradients& grads, Buffer workspace, Layout layout,
                        Stream stream) {
  const Place place{x.device, {"x"}};
  const NormRopeArgs forward = checked(x, how, {"grads.x"}, grads.x, layout);
  const Shape& shape = forward.shape;
  check_activation({"out_grad"}, out_grad, layout, place);
  check_same_shape({"out_grad"}, out_grad, x, place);
  NormRopeBackwardArgs args{
      .forward = forward, .out_grad = view_of(out_grad, layout), .most_parts = most_parts(shape)};
  if (!how.weight) args.forward.x = {};

  MemoryCheck memory;
  memory.writes({"grads.x"}, grads.x);
  if (grads.weight) {
    const Name name{"grads.weight"};
    if (!how.weight) fail(name, " is given, but there is no weight");
    check_tensor(name, *grads.weight, place);
    check_float(name, *grads.weight);
    check_same_shape(name, *grads.weight, *how.weight, {x.device, {"weight"}});
    memory.writes(name, *grads.weight);
    memory.writes({"workspace"}, used_bytes({"workspace"}, workspace, share_bytes(shape)));
    args.weight_grad = {.data = grads.weight->data,
                        .dtype = grads.weight->dtype,
                        .channel_stride = grads.weight->strides[0]};
    args.shares = {.data = workspace.data,
                   .dtype = DType::kFloat32,
                   .token_stride = shape.heads * shape.head_dim,
                   .head_stride = shape.head_dim};
  }
  memory.reads({"out_grad"}, out_grad);
  check_reads(memory, x, how);
  // With no tokens the weight's gradient is still written, as zeros.
  engine_for(Backend::kAuto, x.device).norm_rope_backward(args, {x.device, stream});
}

}  // namespace fovea

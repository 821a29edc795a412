// From the caller's tensors to the backends' views. A check looks at a tensor's description, never
// at its address (see memory.hpp); a view takes a tensor that has passed its check.
#pragma once

#include <array>
#include <optional>

#include "core/check/messages.hpp"
#include "core/views.hpp"

namespace fovea::detail {

constexpr bool is_float(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
}

/// The device that a call runs on, and the argument that decided it.
struct Place {
  Device device;
  Name owner;
};

/// Checks what holds for every tensor: its rank, device, sizes and span.
void check_tensor(Name name, const Tensor& tensor, const Place& place);

/// As `check_tensor`, for a tensor that has one possible type.
void check_typed(Name name, const Tensor& tensor, DType dtype, const Place& place);
/// `axes` is what a refusal calls the `expected` shape. The rank must have been checked.
void check_shape(Name name, const Tensor& tensor, const char* axes, Dims expected);
void check_float(Name name, const Tensor& tensor);
/// Checks that the tensor's device computes in its type.
void check_input_type(Name name, const Tensor& tensor);
/// Checks that V has K's type and, but for the head size, its shape. Their ranks are equal.
void check_like_keys(Name name, const Tensor& v, Name keys, const Tensor& k);
void check_layout(Layout layout);
float finite_float(Name name, double value);

/// Checks the limits of engine.hpp.
void check_limits(Name name, const Shape& shape);

/// Checks Q, K, V or an output, and returns its shape.
Shape check_activation(Name name, const Tensor& tensor, Layout layout, const Place& place);
/// As `check_activation`, for one that the device must compute in.
Shape check_input(Name name, const Tensor& tensor, Layout layout, const Place& place);
/// Checks an output against `like`, the tensor that `place` names.
Shape check_output(Name name, const Tensor& out, const Tensor& like, Layout layout,
                   const Place& place);

/// Checks that `mask` broadcasts to [B,H,Sq,Sk].
void check_mask(const Tensor& mask, const Shape& q, std::int64_t keys, const Place& place);
/// Checks that `mask` is a key mask for `k`.
void check_key_mask(const Tensor& mask, const Shape& k, const Place& place);
void check_lengths(const Tensor& lengths, std::int64_t batch, const Place& place);
void check_lse(Name name, const Tensor& lse, const Shape& q, const Place& place);

/// Checks that an argument is given exactly if the plan was made with it.
void check_presence(Name name, bool given, bool planned);
/// Checks that two tensors differ in nothing but their addresses.
void check_as_planned(Name name, const Tensor& given, const Tensor& planned);

bool is_empty(const Tensor& tensor);
/// Whether a mask is the same for every head and query.
bool is_key_mask(const Tensor& mask);
/// Whether it also broadcasts to the batch entries and tokens of `k`.
bool is_key_mask_of(const Tensor& mask, const Shape& k);

/// Zero for an axis of size 1, and for a negative one, which stands for a missing leading axis.
std::int64_t stride_of(const Tensor& tensor, int axis);

/// Of a tensor of four dimensions.
Shape shape_in(const Tensor& tensor, Layout layout);
std::array<std::int64_t, 4> dims_of(const Shape& shape, Layout layout);
/// A packed tensor, of three dimensions, has no layout and a batch stride of 0. So has its LSE.
View view_of(const Tensor& tensor, Layout layout);
MaskView mask_view(const std::optional<Tensor>& mask);
LengthsView lengths_view(const std::optional<Tensor>& lengths);
SinksView sinks_view(const std::optional<Tensor>& sinks);
CountsView counts_view(const std::optional<Tensor>& counts);
LseView lse_view(const std::optional<Tensor>& lse);

}  // namespace fovea::detail

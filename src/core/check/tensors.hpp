// From the caller's tensors to the backends' views. A check looks at a tensor's description, never
// at its address (see memory.hpp); a view takes a tensor that has passed its check.
#pragma once

#include <algorithm>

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

void check_rank(Name name, const Tensor& tensor);
/// Checks what holds for every tensor: its rank, device, sizes and span.
void check_tensor(Name name, const Tensor& tensor, const Place& place);

/// As `check_tensor`, for a tensor that has one possible type.
void check_typed(Name name, const Tensor& tensor, DType dtype, const Place& place);
/// `axes` is what a refusal calls the `expected` shape. The rank must have been checked.
void check_shape(Name name, const Tensor& tensor, const char* axes, Dims expected);
/// Both of those, if the tensor is given.
void check_array(Name name, const std::optional<Tensor>& tensor, DType dtype, const char* axes,
                 std::initializer_list<std::int64_t> shape, const Place& place);
/// `like` is the tensor that `place` names.
void check_same_shape(Name name, const Tensor& tensor, const Tensor& like, const Place& place);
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

/// Checks that `mask` broadcasts to [B,H,Sq,Sk].
void check_mask(const Tensor& mask, const Shape& q, std::int64_t keys, const Place& place);
/// Checks that `mask` is a key mask for `k`.
void check_key_mask(const Tensor& mask, const Shape& k, const Place& place);
void check_lengths(const std::optional<Tensor>& lengths, std::int64_t batch, const Place& place);

inline bool is_empty(const Tensor& tensor) { return std::ranges::count(shape_of(tensor), 0) > 0; }

/// A negative axis stands for a missing leading one, which has size 1.
inline std::int64_t size_along(const Tensor& tensor, int axis) {
  return axis < 0 ? 1 : tensor.shape[axis];
}

/// Zero for an axis of size 1.
inline std::int64_t stride_of(const Tensor& tensor, int axis) {
  return size_along(tensor, axis) <= 1 ? 0 : tensor.strides[axis];
}

/// Whether a mask is the same for every head and query.
inline bool is_key_mask(const Tensor& mask) {
  return stride_of(mask, mask.rank - 3) == 0 && stride_of(mask, mask.rank - 2) == 0;
}

/// Whether it also broadcasts to the batch entries and tokens of `k`.
bool is_key_mask_of(const Tensor& mask, const Shape& k);

/// Of a tensor of four dimensions.
inline Shape shape_in(const Tensor& tensor, Layout layout) {
  const bool nhd = layout == Layout::kNHD;
  return {.batch = tensor.shape[0],
          .tokens = tensor.shape[nhd ? 1 : 2],
          .heads = tensor.shape[nhd ? 2 : 1],
          .head_dim = tensor.shape[3]};
}

inline std::array<std::int64_t, 4> dims_of(const Shape& shape, Layout layout) {
  if (layout == Layout::kNHD) return {shape.batch, shape.tokens, shape.heads, shape.head_dim};
  return {shape.batch, shape.heads, shape.tokens, shape.head_dim};
}

/// A packed tensor, of three dimensions, has no layout and a batch stride of 0. So has its LSE.
inline View view_of(const Tensor& tensor, Layout layout) {
  const bool nhd = layout == Layout::kNHD || tensor.rank == 3;
  const int last = tensor.rank - 1;
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch_stride = stride_of(tensor, last - 3),
          .token_stride = stride_of(tensor, last - (nhd ? 2 : 1)),
          .head_stride = stride_of(tensor, last - (nhd ? 1 : 2)),
          .channel_stride = tensor.shape[last] == 1 ? 1 : tensor.strides[last]};
}

inline LseView lse_view(const std::optional<Tensor>& lse) {
  if (!lse) return {};
  return {.data = static_cast<float*>(lse->data),
          .batch_stride = stride_of(*lse, lse->rank - 3),
          .head_stride = stride_of(*lse, lse->rank - 2),
          .token_stride = stride_of(*lse, lse->rank - 1)};
}

}  // namespace fovea::detail

#include "core/check/tensors.hpp"

#include <cstdlib>
#include <limits>

#include "core/engine.hpp"

namespace fovea {

Tensor Tensor::contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                          Device device) {
  using detail::Dims;
  if (shape.size() > kMaxRank) {
    detail::fail("shape is ", Dims(shape), "; a tensor has at most ", kMaxRank, " dimensions");
  }
  Tensor tensor{
      .data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    const std::int64_t size = tensor.shape[axis];
    tensor.strides[axis] = stride;
    if (size < 0 || __builtin_mul_overflow(stride, std::max<std::int64_t>(size, 1), &stride)) {
      detail::fail("shape is ", Dims(shape),
                   "; sizes must be at least 0, and their product less than 2^63");
    }
  }
  return tensor;
}

namespace detail {
namespace {

/// With at most this many elements between a tensor's ends, byte offsets and their sums fit int64.
constexpr std::int64_t kMaxReach = std::int64_t{1} << 58;

/// The size of a mask along an axis of [B,H,Sq,Sk]. Missing leading axes have size 1.
std::int64_t mask_size(const Tensor& mask, int axis) {
  return size_along(mask, axis + mask.rank - Tensor::kMaxRank);
}

bool broadcasts(const Tensor& mask, int axis, std::int64_t size) {
  return mask_size(mask, axis) == 1 || mask_size(mask, axis) == size;
}

void check_reach(Name name, const Tensor& tensor) {
  if (is_empty(tensor)) return;
  std::int64_t reach = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    std::int64_t step = 0;
    const bool overflow =
        __builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &step);
    if (overflow || step < reach - kMaxReach || step > kMaxReach - reach) {
      fail(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor),
           "; a tensor may span at most 2^58 elements");
    }
    reach += std::abs(step);
  }
}

void check_mask_type(const Tensor& mask, const Place& place) {
  check_tensor({"mask"}, mask, place);
  if (mask.dtype != DType::kBool && !is_float(mask.dtype)) {
    fail<TypeError>("mask has dtype ", mask.dtype,
                    "; expected bool (true keeps), or bfloat16, float16 or float32 (additive)");
  }
}

}  // namespace

void check_rank(Name name, const Tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > Tensor::kMaxRank) {
    fail(name, " has ", tensor.rank, " dimensions; a tensor has 0 to ", Tensor::kMaxRank);
  }
}

void check_tensor(Name name, const Tensor& tensor, const Place& place) {
  check_rank(name, tensor);
  const Device device = tensor.device;
  if (device != Device{} && (device.type != DeviceType::kCuda || device.index < 0)) {
    fail(name, " is on device ", device, "; expected cpu, or cuda with an index of at least 0");
  }
  if (device != place.device) {
    fail(name, " is on ", device, " but ", place.owner, " is on ", place.device,
         "; put every tensor on the same device");
  }
  if (std::ranges::any_of(shape_of(tensor), [](std::int64_t size) { return size < 0; })) {
    fail(name, " has shape ", shape_of(tensor), "; sizes must be at least 0");
  }
  check_reach(name, tensor);
}

void check_typed(Name name, const Tensor& tensor, DType dtype, const Place& place) {
  check_tensor(name, tensor, place);
  if (tensor.dtype != dtype)
    fail<TypeError>(name, " has dtype ", tensor.dtype, "; expected ", dtype);
}

void check_shape(Name name, const Tensor& tensor, const char* axes, Dims expected) {
  if (!std::ranges::equal(shape_of(tensor), expected)) {
    fail(name, " has shape ", shape_of(tensor), "; expected ", axes, " = ", expected);
  }
}

void check_array(Name name, const std::optional<Tensor>& tensor, DType dtype, const char* axes,
                 std::initializer_list<std::int64_t> shape, const Place& place) {
  if (!tensor) return;
  check_typed(name, *tensor, dtype, place);
  check_shape(name, *tensor, axes, shape);
}

void check_same_shape(Name name, const Tensor& tensor, const Tensor& like, const Place& place) {
  if (!std::ranges::equal(shape_of(tensor), shape_of(like))) {
    fail(name, " has shape ", shape_of(tensor), "; it needs the shape of ", place.owner, ", ",
         shape_of(like));
  }
}

void check_float(Name name, const Tensor& tensor) {
  if (!is_float(tensor.dtype)) {
    fail<TypeError>(name, " has dtype ", tensor.dtype, "; expected bfloat16, float16 or float32");
  }
}

void check_input_type(Name name, const Tensor& tensor) {
  check_float(name, tensor);
  if (tensor.dtype == DType::kFloat32 && tensor.device.type != DeviceType::kCpu) {
    fail<TypeError>(name, " has dtype float32 on ", tensor.device,
                    "; a GPU takes bfloat16 or float16");
  }
}

void check_like_keys(Name name, const Tensor& v, Name keys, const Tensor& k) {
  if (v.dtype != k.dtype) {
    fail<TypeError>(name, " has dtype ", v.dtype, " but ", keys, " has ", k.dtype,
                    "; they need the same dtype");
  }
  if (!std::ranges::equal(shape_of(v).first(v.rank - 1), shape_of(k).first(k.rank - 1))) {
    fail(name, " has shape ", shape_of(v), " but ", keys, " has ", shape_of(k),
         "; they need the same shape");
  }
}

void check_layout(Layout layout) {
  if (layout != Layout::kNHD && layout != Layout::kHND) {
    fail("layout is ", layout, "; expected NHD or HND");
  }
}

float finite_float(Name name, double value) {
  if (std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
    fail(name, " is ", value, "; it must be finite as a float32");
  }
  return static_cast<float>(value);
}

void check_limits(Name name, const Shape& shape) {
  if (shape.head_dim < 1) {
    fail(name, " has head size ", shape.head_dim, "; expected 1 to ", kMaxHeadDim);
  }
  if (shape.head_dim > kMaxHeadDim) {
    fail<NotImplementedError>(name, " has head size ", shape.head_dim,
                              "; there are kernels for 1 to ", kMaxHeadDim);
  }
  if (shape.tokens > kMaxTokens) {
    fail(name, " has ", shape.tokens, " tokens; the limit is ", kMaxTokens);
  }
  std::int64_t blocks = 1;
  for (const std::int64_t count :
       {shape.batch, shape.heads, ceil_div<std::int64_t>(shape.tokens, kBlock)}) {
    if (__builtin_mul_overflow(blocks, std::max<std::int64_t>(count, 1), &blocks) ||
        blocks > kMaxBlocks) {
      fail(name, " has batch size ", shape.batch, ", ", shape.heads, " heads and ", shape.tokens,
           " tokens; the limit is ", kMaxBlocks, " blocks of ", kBlock,
           " tokens in all, so split the batch");
    }
  }
}

Shape check_activation(Name name, const Tensor& tensor, Layout layout, const Place& place) {
  check_layout(layout);
  const bool nhd = layout == Layout::kNHD;
  check_tensor(name, tensor, place);
  if (tensor.rank != 4) {
    fail(name, " has shape ", shape_of(tensor), "; layout ", layout, " expects 4 dimensions, ",
         nhd ? "[batch, tokens, heads, head size]" : "[batch, heads, tokens, head size]");
  }
  check_float(name, tensor);
  const Shape shape = shape_in(tensor, layout);
  check_limits(name, shape);
  return shape;
}

Shape check_input(Name name, const Tensor& tensor, Layout layout, const Place& place) {
  const Shape shape = check_activation(name, tensor, layout, place);
  check_input_type(name, tensor);
  return shape;
}

void check_mask(const Tensor& mask, const Shape& q, std::int64_t keys, const Place& place) {
  check_mask_type(mask, place);
  const std::array scores{q.batch, q.heads, q.tokens, keys};
  for (int axis = 0; axis < Tensor::kMaxRank; ++axis) {
    if (!broadcasts(mask, axis, scores[axis])) {
      fail("mask has shape ", shape_of(mask),
           "; it must broadcast to [batch, heads, queries, keys] = ", Dims(scores));
    }
  }
}

void check_key_mask(const Tensor& mask, const Shape& k, const Place& place) {
  check_mask_type(mask, place);
  if (!is_key_mask_of(mask, k)) {
    fail("mask has shape ", shape_of(mask), "; prepare takes a mask that broadcasts to [", k.batch,
         ", 1, 1, ", k.tokens, "], and attend one that varies by head or query");
  }
}

void check_lengths(const std::optional<Tensor>& lengths, std::int64_t batch, const Place& place) {
  check_array({"kv_lengths"}, lengths, DType::kInt32, "[batch]", {batch}, place);
}

bool is_key_mask_of(const Tensor& mask, const Shape& k) {
  const bool has_rows = mask_size(mask, 1) > 0 && mask_size(mask, 2) > 0;
  return has_rows && is_key_mask(mask) && broadcasts(mask, 0, k.batch) &&
         broadcasts(mask, 3, k.tokens);
}

}  // namespace detail
}  // namespace fovea

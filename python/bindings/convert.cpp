#include <algorithm>

#include "bindings.hpp"

namespace fovea::python {
namespace {

DType to_dtype(std::string_view name, nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [type](Code code, int bits) {
    return type.code == static_cast<std::uint8_t>(code) && type.bits == bits && type.lanes == 1;
  };
  if (is(Code::Bfloat, 16)) return DType::kBFloat16;
  if (is(Code::Float, 16)) return DType::kFloat16;
  if (is(Code::Float, 32)) return DType::kFloat32;
  if (is(Code::Bool, 8)) return DType::kBool;
  // As bytes, since older versions of PyTorch put no 8-bit float in a capsule.
  if (is(Code::UInt, 8)) return DType::kFloat8E4M3;
  // Words of bits may be unsigned.
  if (is(Code::Int, 32) || is(Code::UInt, 32)) return DType::kInt32;
  throw TypeError(std::string(name) + " has " + std::to_string(type.bits) +
                  "-bit elements of DLPack type " + std::to_string(type.code) +
                  "; fovea reads bfloat16, float16, float32, bool and int32");
}

Device to_device(std::string_view name, const Array& array) {
  const auto [type, index] = array.device;
  if (type == nb::device::cpu::value) return {};
  if (type == nb::device::cuda::value) return {DeviceType::kCuda, index};
  throw ValueError(std::string(name) + " is on a device of DLPack type " + std::to_string(type) +
                   "; use the CPU or an NVIDIA GPU");
}

void* data_of(const Array& array) {
  return static_cast<std::byte*>(array.data) + array.byte_offset;
}

}  // namespace

Tensor to_tensor(std::string_view name, const Array& array) {
  if (array.ndim > Tensor::kMaxRank) {
    throw ValueError(std::string(name) + " has " + std::to_string(array.ndim) +
                     " dimensions; fovea takes at most " + std::to_string(Tensor::kMaxRank));
  }
  Tensor tensor{.data = data_of(array),
                .dtype = to_dtype(name, array.dtype),
                .device = to_device(name, array),
                .rank = array.ndim};
  std::copy_n(array.shape, array.ndim, tensor.shape.begin());
  std::copy_n(array.strides, array.ndim, tensor.strides.begin());
  return tensor;
}

std::optional<Tensor> to_tensor(std::string_view name, const MaybeArray& array) {
  if (!array) return std::nullopt;
  return to_tensor(name, *array);
}

Buffer to_buffer(std::string_view name, const MaybeArray& array) {
  if (!array) return {};
  if (array->ndim != 1 || (array->shape[0] > 1 && array->strides[0] != 1)) {
    throw ValueError(std::string(name) + " must be a contiguous tensor of one dimension");
  }
  return {data_of(*array), static_cast<std::size_t>(array->shape[0]) * array->dtype.bits / 8};
}

}  // namespace fovea::python

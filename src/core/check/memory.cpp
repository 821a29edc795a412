#include "core/check/memory.hpp"

#include <cstdlib>

#include "core/check/tensors.hpp"

namespace fovea::detail {
namespace {

std::int64_t address_of(const void* data) { return reinterpret_cast<std::intptr_t>(data); }

void check_address(Name name, const void* data, std::int64_t alignment) {
  if (data == nullptr) fail(name, " has a null address; only an empty one may");
  if ((address_of(data) & (alignment - 1)) != 0) {
    fail(name, " is at address ", data, "; it must be aligned to ", alignment, " bytes");
  }
}

Footprint footprint(Name name, const Tensor& tensor) {
  const std::int64_t element = element_bytes(tensor.dtype);
  check_address(name, tensor.data, element);
  const std::int64_t first = address_of(tensor.data);
  Footprint bytes{.name = name, .begin = first, .end = first + element, .element = element};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t stride = tensor.strides[axis] * element;
    const std::int64_t reach = stride * (tensor.shape[axis] - 1);
    (reach < 0 ? bytes.begin : bytes.end) += reach;
    bytes.axes[axis] = {.stride = std::abs(stride), .reach = std::abs(reach)};
  }
  return bytes;
}

/// True if each axis steps over all the finer ones, as in any slice or transpose of a dense tensor.
bool elements_are_distinct(const Tensor& tensor, const Footprint& bytes) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t stride = bytes.axes[axis].stride;
    std::int64_t finer = bytes.element;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && bytes.axes[other].stride <= stride) finer += bytes.axes[other].reach;
    }
    if (stride < finer) return false;
  }
  return true;
}

/// Modulo `period`, the tensor lies within this many bytes from its `begin`.
std::int64_t width_modulo(const Footprint& bytes, std::int64_t period) {
  std::int64_t width = bytes.element;
  for (const Footprint::Axis& axis : bytes.axes) {
    if (axis.stride % period != 0) width += axis.reach;
  }
  return width;
}

/// Slices of one fused tensor interleave, but each keeps to its own part of every `period` bytes.
bool apart_modulo(const Footprint& a, const Footprint& b, std::int64_t period) {
  if (period == 0) return false;
  const std::int64_t gap = (((b.begin - a.begin) % period) + period) % period;
  return width_modulo(a, period) <= gap && width_modulo(b, period) <= period - gap;
}

/// True only if the two share no byte. It may miss an irregular interleaving.
bool provably_apart(const Footprint& a, const Footprint& b) {
  if (a.end <= b.begin || b.end <= a.begin) return true;
  const auto separates = [&](const Footprint::Axis& axis) {
    return apart_modulo(a, b, axis.stride);
  };
  return std::ranges::any_of(a.axes, separates) || std::ranges::any_of(b.axes, separates);
}

}  // namespace

void MemoryCheck::writes(Name name, const Tensor& tensor) {
  if (is_empty(tensor)) return;
  const Footprint bytes = footprint(name, tensor);
  if (!elements_are_distinct(tensor, bytes)) {
    fail(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor),
         ", so it may overlap itself; pass a dense tensor, or a slice or transpose of one");
  }
  check_apart(bytes);
  written_.at(count_++) = bytes;
}

void MemoryCheck::reads(Name name, const Tensor& tensor) const {
  if (!is_empty(tensor)) check_apart(footprint(name, tensor));
}

void MemoryCheck::check_apart(const Footprint& other) const {
  for (std::size_t i = 0; i < count_; ++i) {
    if (!provably_apart(written_[i], other)) {
      fail(written_[i].name, " overlaps ", other.name, " in memory; give ", written_[i].name,
           " memory of its own");
    }
  }
}

Tensor used_bytes(Name name, Buffer buffer, std::size_t needed) {
  if (buffer.bytes < needed) fail(name, " has ", buffer.bytes, " bytes; it needs ", needed);
  if (needed > 0) check_address(name, buffer.data, Buffer::kAlignment);
  return Tensor::contiguous(buffer.data, DType::kBool, {static_cast<std::int64_t>(needed)});
}

}  // namespace fovea::detail

// Tensors and buffers that own their memory. Number formats are converted here from their
// definitions, so that a fault in the library's conversions cannot hide itself.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <memory>
#include <random>
#include <vector>

#include "fovea/fovea.hpp"

namespace fovea::test {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// A position in a tensor; entries past its rank are 0.
using Index = std::array<std::int64_t, Tensor::kMaxRank>;

/// A 16-bit IEEE-like number format.
struct Float16Format {
  int mantissa_bits, bias;

  static Float16Format of(DType dtype) {
    return dtype == DType::kFloat16 ? Float16Format{10, 15} : Float16Format{7, 127};
  }
  [[nodiscard]] int infinity() const { return (2 * bias + 1) << mantissa_bits; }

  [[nodiscard]] double decode(std::uint16_t bits) const {
    const int magnitude = bits & 0x7fff;
    const int exponent = std::max(magnitude >> mantissa_bits, 1);
    double value =
        std::ldexp(magnitude - ((exponent - 1) << mantissa_bits), exponent - bias - mantissa_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? kInf : kNan;
    return bits == magnitude ? value : -value;
  }

  [[nodiscard]] std::uint16_t encode(double value) const {
    int magnitude = std::isnan(value) ? 0x7fff : infinity();
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), 1 - bias);
      const auto steps = std::lrint(std::ldexp(std::abs(value), mantissa_bits - exponent));
      magnitude =
          std::min(magnitude, ((exponent + bias - 1) << mantissa_bits) + static_cast<int>(steps));
    }
    return static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
  }
};

/// It has no infinity, and saturates.
struct E4M3Format {
  static constexpr Float16Format kFields{3, 7};
  static constexpr int kNanCode = 0x7f, kSign = 0x80;

  static double decode(std::uint8_t code) {
    const int magnitude = code & kNanCode;
    // The last exponent holds numbers too: twice those of the one before.
    const int last = magnitude >= kFields.infinity() ? 1 : 0;
    const double value = std::ldexp(kFields.decode(magnitude - 8 * last), last);
    if (magnitude == kNanCode) return kNan;
    return code == magnitude ? value : -value;
  }

  static std::uint8_t encode(double value) {
    if (std::isnan(value)) return kNanCode;
    const double magnitude = std::min(std::abs(value), 448.0);
    const int code =
        magnitude >= 128 ? kFields.encode(magnitude / 2) + 8 : kFields.encode(magnitude);
    return static_cast<std::uint8_t>(code | (std::signbit(value) ? kSign : 0));
  }
};

inline std::int64_t size_of(DType dtype) {
  constexpr std::array kSizes{2, 2, 4, 1, 4, 1};
  return kSizes.at(static_cast<std::size_t>(dtype));
}

template <class T = std::byte>
T* address(const Tensor& tensor, const Index& index) {
  std::int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) offset += index[axis] * tensor.strides[axis];
  void* element = static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype);
  return static_cast<T*>(element);
}

inline double load(const Tensor& tensor, const Index& index) {
  if (tensor.dtype == DType::kFloat32) return *address<float>(tensor, index);
  if (tensor.dtype == DType::kInt32) return *address<std::int32_t>(tensor, index);
  if (tensor.dtype == DType::kBool) return *address<std::uint8_t>(tensor, index);
  if (tensor.dtype == DType::kFloat8E4M3) {
    return E4M3Format::decode(*address<std::uint8_t>(tensor, index));
  }
  return Float16Format::of(tensor.dtype).decode(*address<std::uint16_t>(tensor, index));
}

inline void store(const Tensor& tensor, const Index& index, double value) {
  if (tensor.dtype == DType::kFloat32) {
    *address<float>(tensor, index) = static_cast<float>(value);
  } else if (tensor.dtype == DType::kInt32) {
    *address<std::int32_t>(tensor, index) = static_cast<std::int32_t>(value);
  } else if (tensor.dtype == DType::kBool) {
    *address<std::uint8_t>(tensor, index) = value != 0 ? 1 : 0;
  } else if (tensor.dtype == DType::kFloat8E4M3) {
    *address<std::uint8_t>(tensor, index) = E4M3Format::encode(value);
  } else {
    *address<std::uint16_t>(tensor, index) = Float16Format::of(tensor.dtype).encode(value);
  }
}

/// Calls `visit(index)` for every element, in row-major order.
template <class Visit>
void for_each_index(const Tensor& tensor, Visit visit) {
  const auto size = [&](int axis) { return axis < tensor.rank ? tensor.shape[axis] : 1; };
  Index i{};
  for (i[0] = 0; i[0] < size(0); ++i[0]) {
    for (i[1] = 0; i[1] < size(1); ++i[1]) {
      for (i[2] = 0; i[2] < size(2); ++i[2]) {
        for (i[3] = 0; i[3] < size(3); ++i[3]) visit(i);
      }
    }
  }
}

/// Sets each element to `value(index)`, rounded to the tensor's type.
template <class Value>
Tensor fill(const Tensor& tensor, Value value) {
  for_each_index(tensor, [&](const Index& i) { store(tensor, i, static_cast<double>(value(i))); });
  return tensor;
}

inline std::vector<double> values(const Tensor& tensor) {
  std::vector<double> all;
  for_each_index(tensor, [&](const Index& i) { all.push_back(load(tensor, i)); });
  return all;
}

inline bool all_nan(const Tensor& tensor) {
  return std::ranges::all_of(values(tensor), [](double x) { return std::isnan(x); });
}

/// Elements `begin` to `end - 1` along an axis, as a view.
inline Tensor slice(Tensor tensor, int axis, std::int64_t begin, std::int64_t end) {
  Index first{};
  first[axis] = begin;
  tensor.data = address(tensor, first);
  tensor.shape[axis] = end - begin;
  return tensor;
}

/// The same memory in the other layout.
inline Tensor swap_layout(Tensor tensor) {
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

/// Owns the memory of a test. New memory holds bytes of 0xff: NaN in every floating-point type.
class Pool {
 public:
  explicit Pool(unsigned seed = 0) : random_(seed) {}

  Buffer buffer(std::size_t bytes) {
    std::size_t space = bytes + Buffer::kAlignment;
    void* data = blocks_.emplace_back(space, std::byte{0xff}).data();
    return {std::align(Buffer::kAlignment, bytes, data, space), bytes};
  }

  Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape) {
    std::int64_t bytes = size_of(dtype);
    for (const std::int64_t size : shape) bytes *= size;
    return Tensor::contiguous(buffer(bytes).data, dtype, shape);
  }

  Tensor normal(DType dtype, std::initializer_list<std::int64_t> shape, double mean = 0,
                double deviation = 1) {
    std::normal_distribution<double> draw(mean, deviation);
    return fill(tensor(dtype, shape), [&](const Index&) { return draw(random_); });
  }

  /// A boolean mask that keeps each entry with probability `kept`.
  Tensor mask(std::initializer_list<std::int64_t> shape, double kept = 0.7) {
    std::bernoulli_distribution draw(kept);
    return fill(tensor(DType::kBool, shape), [&](const Index&) { return draw(random_); });
  }

  Tensor lengths(const std::vector<int>& counts) {
    return fill(tensor(DType::kInt32, {std::ssize(counts)}),
                [&](const Index& i) { return counts[i[0]]; });
  }

  /// An output and an LSE for `q`.
  Outputs outputs(const Tensor& q, DType dtype, Layout layout = Layout::kNHD) {
    const Index hnd = (layout == Layout::kHND ? q : swap_layout(q)).shape;
    return {.out = tensor(dtype, {q.shape[0], q.shape[1], q.shape[2], q.shape[3]}),
            .lse = tensor(DType::kFloat32, {hnd[0], hnd[1], hnd[2]})};
  }

  /// Plans and runs a whole call into new outputs of Q's type.
  Outputs run(const Inputs& inputs, const Options& options = {}) {
    const Plan planned = plan(inputs, options);
    const Outputs result = outputs(inputs.q, inputs.q.dtype, options.layout);
    attention(planned, inputs, result, buffer(planned.workspace_bytes()));
    return result;
  }

 private:
  std::vector<std::vector<std::byte>> blocks_;
  std::mt19937 random_;
};

}  // namespace fovea::test

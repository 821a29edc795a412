// Lays arrays out in a buffer. One description serves sizing the buffer and finding its parts.
#pragma once

#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// Cuts typed arrays from a buffer, or only adds up their sizes if it is null.
class Carver {
 public:
  Carver(void* buffer, std::size_t reserved)
      : base_(static_cast<std::byte*>(buffer)), arena_(reserved) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::size_t offset = arena_.take(count * sizeof(T));
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  /// A tensor laid out [batch][head][token][channel], with rows padded to 8 channels as TMA needs.
  detail::View aligned_copy(const detail::Shape& shape, DType dtype) {
    const auto row = detail::round_up<std::int64_t>(shape.head_dim, 8);
    const std::int64_t elements = shape.batch * shape.heads * shape.tokens * row;
    return {.data = take<std::byte>(elements * detail::element_bytes(dtype)),
            .dtype = dtype,
            .batch_stride = shape.heads * shape.tokens * row,
            .token_stride = row,
            .head_stride = shape.tokens * row};
  }

  QuantizedRows quantized_rows(const detail::Shape& shape) {
    const std::int64_t rows = padded_rows(shape);
    return {.blocks = take<std::uint8_t>(rows * padded_head_dim(shape.head_dim)),
            .scales = take<float>(rows)};
  }

  std::uint8_t* quantized_values(const detail::Shape& shape, PvFormat pv) {
    const int head_dim = padded_head_dim(shape.head_dim);
    const int slices = head_dim / slice_channels(head_dim);
    return take<std::uint8_t>(padded_rows(shape) / kBlock * slices *
                              value_block_bytes(head_dim, pv));
  }

  static std::int64_t padded_rows(const detail::Shape& shape) {
    return shape.batch * shape.heads * detail::round_up<std::int64_t>(shape.tokens, kBlock);
  }

  [[nodiscard]] std::size_t size() const { return arena_.size(); }

 private:
  std::byte* base_;
  detail::Arena arena_;
};

}  // namespace fovea::cuda

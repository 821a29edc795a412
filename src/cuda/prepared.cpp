#include "cuda/prepared.hpp"

#include <algorithm>

namespace fovea::cuda {
namespace {

using detail::ceil_div;
using detail::round_up;
using detail::Shape;
using detail::View;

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

  /// A 16-bit tensor with strides that TMA accepts.
  View aligned_copy(const Shape& shape, DType dtype) {
    const std::int64_t row = round_up<std::int64_t>(shape.head_dim, 8);
    return {.data = take<std::uint16_t>(shape.batch * shape.heads * shape.tokens * row),
            .dtype = dtype,
            .batch_stride = shape.heads * shape.tokens * row,
            .token_stride = row,
            .head_stride = shape.tokens * row};
  }

  QuantizedRows quantized_rows(const Shape& shape) {
    const std::int64_t rows = padded_rows(shape);
    return {.blocks = take<std::uint8_t>(rows * padded_head_dim(shape.head_dim)),
            .scales = take<float>(rows)};
  }

  static std::int64_t padded_rows(const Shape& shape) {
    return shape.batch * shape.heads * round_up<std::int64_t>(shape.tokens, kBlock);
  }

  [[nodiscard]] std::size_t size() const { return arena_.size(); }

 private:
  std::byte* base_;
  detail::Arena arena_;
};

QuantizedKv carve_quantized(Carver& carver, const Shape& shape, int blocks) {
  // Enough runs to fill the GPU while they are summarised, few enough to add up quickly.
  constexpr int kLeastRunTokens = 256;
  constexpr int kMostRuns = 64;
  const int tokens = static_cast<int>(shape.tokens);
  const int head_dim = padded_head_dim(shape.head_dim);
  const std::int64_t heads = shape.batch * shape.heads;
  const int slices = head_dim / slice_channels(head_dim);

  QuantizedKv kv;
  kv.run_tokens = std::max(kLeastRunTokens, round_up(ceil_div(tokens, kMostRuns), kBlock));
  kv.runs = ceil_div(tokens, kv.run_tokens);
  kv.k = carver.quantized_rows(shape);
  kv.v = carver.take<std::uint8_t>(heads * slices * blocks * value_block_bytes(head_dim));
  kv.key_mean = carver.take<float>(heads * head_dim);
  kv.channels = carver.take<ValueChannel>(heads * head_dim);
  kv.stored_sums = carver.take<unsigned long long>(heads * head_dim);
  kv.summaries = carver.take<ChannelSummary>(heads * kv.runs * head_dim);
  return kv;
}

}  // namespace

PreparedKv::PreparedKv(const KvFormat& format, void* buffer) {
  Carver carver(buffer, sizeof(KvFormat));
  keys.tokens = static_cast<int>(format.tokens);
  keys.blocks = ceil_div(keys.tokens, kBlock);
  const bool masked = format.key_mask != KeyMask::kNone;
  if (masked || format.has_lengths) keys.spans = carver.take<KeySpan>(format.batch);
  if (masked) {
    keys.bias = carver.take<float>(format.batch * keys.blocks * kBlock);
    keys.flags = carver.take<std::uint8_t>(format.batch * keys.blocks);
  }
  if (format.quantized) {
    quantized = carve_quantized(carver, shape_of(format), keys.blocks);
  } else if (!format.in_place) {
    k = carver.aligned_copy(shape_of(format), format.dtype);
    v = carver.aligned_copy(shape_of(format), format.dtype);
  }
  bytes = carver.size();
}

Scratch::Scratch(const detail::Problem& problem, void* buffer) {
  Carver carver(buffer, 0);
  if (!problem.kv.in_place) spans = carver.take<KeySpan>(problem.q.batch);
  if (problem.kv.quantized) {
    quantized = carver.quantized_rows(problem.q);
    shifts = carver.take<float>(Carver::padded_rows(problem.q));
  } else if (!problem.q_in_place) {
    q = carver.aligned_copy(problem.q, problem.kv.dtype);
  }
  bytes = carver.size();
}

bool is_vectorized(const View& view, std::int64_t head_dim, int bytes) {
  const int elements = bytes / detail::element_bytes(view.dtype);
  const std::int64_t steps = view.batch_stride | view.token_stride | view.head_stride | head_dim;
  return view.channel_stride == 1 && steps % elements == 0 &&
         reinterpret_cast<std::uintptr_t>(view.data) % bytes == 0;
}

}  // namespace fovea::cuda

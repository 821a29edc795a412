// Tensors as the backends see them: checked, with named axes, whatever the caller's layout was.
// Plain data, so that kernels take them by value. Strides count elements.
#pragma once

#include <cstdint>

#include "fovea/tensor.hpp"

#ifdef __CUDACC__
#define FOVEA_HOST_DEVICE __host__ __device__
#else
#define FOVEA_HOST_DEVICE
#endif

namespace fovea::detail {

FOVEA_HOST_DEVICE constexpr int element_bytes(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kFloat8E4M3:
      return 1;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      break;
  }
  return 4;
}

struct Shape {
  std::int64_t batch = 0, tokens = 0, heads = 0, head_dim = 0;

  bool operator==(const Shape&) const = default;
};

constexpr Shape with_tokens(Shape shape, std::int64_t tokens) {
  shape.tokens = tokens;
  return shape;
}

/// Q, K, V or an output. An axis of size 1 has stride 0, except that such a channel axis has 1.
struct View {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  std::int64_t batch_stride = 0, token_stride = 0, head_stride = 0, channel_stride = 1;

  [[nodiscard]] FOVEA_HOST_DEVICE std::int64_t offset(std::int64_t batch, std::int64_t token,
                                                      std::int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

/// A mask over [B,H,Sq,Sk]; a broadcast axis has stride 0. Null `data` is no mask. A key mask of
/// int32 keeps the keys whose entry is positive.
struct MaskView {
  const void* data = nullptr;
  DType dtype = DType::kBool;
  std::int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
};

/// fp32 [B,H,Sq]. Null `data` is no LSE.
struct LseView {
  float* data = nullptr;
  std::int64_t batch_stride = 0, head_stride = 0, token_stride = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE float& at(std::int64_t batch, std::int64_t token,
                                            std::int64_t head) const {
    return data[batch * batch_stride + token * token_stride + head * head_stride];
  }
};

/// int32 [B]. Null `data` means that every key counts.
struct LengthsView {
  const std::int32_t* data = nullptr;
  std::int64_t stride = 0;
};

/// int32 [B,N]. Null `data` is no counts.
struct CountsView {
  std::int32_t* data = nullptr;
  std::int64_t batch_stride = 0, block_stride = 0;

  FOVEA_HOST_DEVICE void store(std::int64_t batch, std::int64_t block, int count) const {
    if (data != nullptr) data[batch * batch_stride + block * block_stride] = count;
  }
};

/// fp32 [H], in natural-log units. Null `data` is no sinks.
struct SinksView {
  const float* data = nullptr;
  std::int64_t stride = 0;
};

struct Result {
  View out;
  LseView lse;
};

}  // namespace fovea::detail

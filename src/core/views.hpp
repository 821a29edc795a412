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
  if (dtype == DType::kBool || dtype == DType::kFloat8E4M3) return 1;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
}

struct Shape {
  std::int64_t batch = 0, tokens = 0, heads = 0, head_dim = 0;

  bool operator==(const Shape&) const = default;
};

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

/// A mask over [B,H,Sq,Sk]; a broadcast axis has stride 0. Null `data` is no mask.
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

#include "cuda/sm90/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>

#include "cuda/runtime.hpp"
#include "fovea/errors.hpp"

namespace fovea::cuda::sm90 {
namespace {

constexpr std::int64_t kElementBytes = 2;
constexpr std::int64_t kAlignment = 16;

/// Token, head and batch strides in bytes. TMA wants a valid one even for an axis of size 1.
std::array<std::int64_t, 3> byte_strides(const detail::View& view, const detail::Shape& shape) {
  const auto bytes = [](std::int64_t stride, std::int64_t size) {
    return size > 1 ? stride * kElementBytes : kAlignment;
  };
  return {bytes(view.token_stride, shape.tokens), bytes(view.head_stride, shape.heads),
          bytes(view.batch_stride, shape.batch)};
}

/// Looked up through the runtime, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  constexpr unsigned kSinceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion,
                                         cudaEnableDefault, nullptr),
        "looking up cuTensorMapEncodeTiled");
  if (function == nullptr) throw Error("the NVIDIA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/// Boxes of 64 channels by `box_rows` along the second axis.
CUtensorMap encode_map(void* data, std::array<std::int64_t, 4> shape,
                       std::array<std::int64_t, 3> byte_steps, int box_rows) {
  static const auto encode = find_encoder();
  CUtensorMap map{};
  if (std::ranges::min(shape) == 0) return map;

  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 3> strides{};
  std::ranges::copy(shape, sizes.begin());
  std::ranges::copy(byte_steps, strides.begin());
  const std::array<cuuint32_t, 4> box{64, static_cast<cuuint32_t>(box_rows), 1, 1};
  constexpr std::array<cuuint32_t, 4> kEveryElement{1, 1, 1, 1};
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), data, sizes.data(), strides.data(),
      box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error("the NVIDIA driver refused a tensor map, with error " + std::to_string(status));
  }
  return map;
}

}  // namespace

bool tma_can_read(const detail::View& view, const detail::Shape& shape) {
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;
  return view.channel_stride == 1 &&
         reinterpret_cast<std::uintptr_t>(view.data) % kAlignment == 0 &&
         shape.head_dim * kElementBytes % kAlignment == 0 &&
         std::ranges::all_of(byte_strides(view, shape), [](std::int64_t stride) {
           return stride > 0 && stride < kStrideLimit && stride % kAlignment == 0;
         });
}

CUtensorMap tensor_map(const detail::View& view, const detail::Shape& shape, int box_tokens) {
  return encode_map(view.data, {shape.head_dim, shape.tokens, shape.heads, shape.batch},
                    byte_strides(view, shape), box_tokens);
}

CUtensorMap trimming_map(const detail::View& view, const detail::Shape& shape) {
  const std::int64_t token = view.token_stride * kElementBytes;
  // Both middle axes step by a token.
  return encode_map(static_cast<std::byte*>(view.data) - detail::kBlock * token,
                    {shape.head_dim, detail::kBlock, shape.tokens + 1, shape.batch * shape.heads},
                    {token, token, view.head_stride * kElementBytes}, detail::kBlock);
}

}  // namespace fovea::cuda::sm90

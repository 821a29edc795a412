// What an attention loop is given, and the way from there to its kernel.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/family.hpp"
#include "cuda/routed.hpp"

namespace fovea::cuda {

/// An attend stage whose operands are all in the form that the kernel reads.
struct LoopInput {
  const detail::Problem& problem;
  /// With the aligned copies, where any were made, in place of the caller's tensors.
  const detail::AttendArgs& args;
  const PreparedKv& kv;
  const Scratch& scratch;
  Division division;
  int multiprocessors;
  cudaStream_t stream;
  Routing routing{};
  /// Skip-softmax marks the blocks that it visits here, if not null.
  std::uint8_t* visited = nullptr;
};

/// Calls `use.operator()<N>()` with `numbers` as a constant.
void with_numbers(Numbers numbers, auto use) {
  using enum Numbers;
  switch (numbers) {
    case kBf16:
      return use.template operator()<kBf16>();
    case kFp16:
      return use.template operator()<kFp16>();
    case kInt8Fp8:
      return use.template operator()<kInt8Fp8>();
    case kFp8Fp8:
      return use.template operator()<kFp8Fp8>();
    case kInt8Fp16:
      return use.template operator()<kInt8Fp16>();
    case kFp8Fp16:
      return use.template operator()<kFp8Fp16>();
  }
}

/// Calls `use.operator()<K>()` with `kernel` as a constant. It instantiates `use` for exactly the
/// kernels of format `N` that `WidestHead` declares.
template <Numbers N, auto WidestHead, int HeadDim = padded_head_dim(1)>
void with_kernel(Kernel kernel, auto use) {
  if constexpr (HeadDim < detail::kMaxHeadDim) {
    if (kernel.head_dim > HeadDim) return with_kernel<N, WidestHead, 2 * HeadDim>(kernel, use);
  }
  const auto with = [&]<Variant V>() {
    if constexpr (HeadDim <= WidestHead(N, V)) use.template operator()<Kernel{N, HeadDim, V}>();
  };
  using enum Variant;
  switch (kernel.variant) {
    case kPlain:
      return with.template operator()<kPlain>();
    case kGeneral:
      return with.template operator()<kGeneral>();
    case kSkip:
      return with.template operator()<kSkip>();
    case kRouted:
      return with.template operator()<kRouted>();
  }
}

}  // namespace fovea::cuda

// Running a call in passes over its heads, which use one workspace in turn.
#pragma once

#include "core/call.hpp"

namespace fovea::detail {

/// In how many passes `attention` computes a problem: 1 or 2.
inline int count_passes(const Problem& whole) {
  // The 8-bit copies of all heads would raise the peak memory of a video model. Past this size,
  // half the heads are long enough to fill a GPU.
  constexpr std::size_t kLargeBytes = std::size_t{512} << 20;
  const KvFormat& kv = whole.kv;
  const bool halved = kv.quantized && kv.bytes > kLargeBytes && kv.heads % 2 == 0 &&
                      !whole.sparse.takes_pattern && !whole.sequences.ragged();
  return halved ? 2 : 1;
}

/// What each of them computes.
inline Problem problem_of_pass(const Engine& engine, Problem whole, int passes) {
  if (passes == 1) return whole;
  whole.q.heads /= passes;
  whole.kv.heads /= passes;
  whole.kv = engine.complete(whole.kv);
  return whole;
}

/// The call with only that pass's heads of every tensor.
inline Call heads_of_pass(Call call, int pass, int passes) {
  for_each_tensor(call, [=](Argument argument, Tensor* tensor) {
    if (tensor == nullptr || argument.head_axis == 0) return;
    const int axis = tensor->rank - argument.head_axis;
    if (axis < 0 || tensor->shape[axis] == 1) return;  // It is broadcast over the heads.
    tensor->shape[axis] /= passes;
    const std::int64_t skipped = pass * tensor->shape[axis] * tensor->strides[axis];
    tensor->data = static_cast<std::byte*>(tensor->data) + skipped * element_bytes(tensor->dtype);
  });
  return call;
}

}  // namespace fovea::detail

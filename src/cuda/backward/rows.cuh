// Element-wise work on a block of 64 tokens, of which each thread has 8 channels of a few.
#pragma once

#include "cuda/prepare/source.cuh"

namespace fovea::cuda::backward {

constexpr int kRowThreads = 256;

/// Writes the caller's tensor, whatever its strides and alignment. It may be absent.
class Destination {
 public:
  Destination(const View& view, std::int64_t head_dim)
      : view_(view),
        head_dim_(static_cast<int>(head_dim)),
        vectorized_(is_vectorized(view, head_dim, 16)) {}

  [[nodiscard]] FOVEA_INLINE bool exists() const { return view_.data != nullptr; }

  /// Writes `value(c)` to channel `first + c`, for c below 8.
  template <class T>
  FOVEA_INLINE void store(int batch, int token, int head, int first, auto value) const {
    if (token < 0 || first >= head_dim_) return;
    const std::int64_t offset = view_.offset(batch, token, head) + first * view_.channel_stride;
    if (vectorized_) {
      Channels<8> unit;
#pragma unroll
      for (int c = 0; c < 8; c += 2) unit.pairs[c / 2] = pack_pair<T>(value(c), value(c + 1));
      *reinterpret_cast<Channels<8>*>(static_cast<T*>(view_.data) + offset) = unit;
      return;
    }
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      if (first + c >= head_dim_) break;
      static_cast<T*>(view_.data)[offset + c * view_.channel_stride] = static_cast<T>(value(c));
    }
  }

 private:
  View view_;
  int head_dim_;
  bool vectorized_;
};

/// A thread's rows of a block, for a padded head size of `D`.
template <int D>
struct Rows {
  static constexpr int kUnits = D / 8, kCount = kBlock * kUnits / kRowThreads;
  using Values = Channels<8>[kCount];

  int batch, head;
  /// The caller's token in each, or a negative number.
  int tokens[kCount];

  static FOVEA_INLINE int unit() { return static_cast<int>(threadIdx.x % kUnits); }
  /// The slot of the `i`th, in the block.
  static FOVEA_INLINE int slot(int i) {
    return static_cast<int>(threadIdx.x / kUnits) + i * (kRowThreads / kUnits);
  }

  /// A row without a token reads as zeros.
  FOVEA_INLINE void load(Values& values, const Source& source) const {
    source.load<false>(values, batch, head, [&](int i) { return int2{tokens[i], 8 * unit()}; });
  }

  /// Writes `value(i, c)` to the thread's `c`th channel of its `i`th row.
  template <class T>
  FOVEA_INLINE void store(const Destination& to, auto value) const {
    if (!to.exists()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      to.store<T>(batch, tokens[i], head, 8 * unit(), [&](int c) { return value(i, c); });
    }
  }

  /// Over the threads that share a row.
  static FOVEA_INLINE float sum(float value) {
#pragma unroll
    for (int bit = 1; bit < kUnits; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
    return value;
  }
};

}  // namespace fovea::cuda::backward

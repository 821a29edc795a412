// Reads the caller's 16-bit Q, K or V, whatever its strides and alignment.
#pragma once

#include "cuda/device.cuh"
#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// `N` consecutive channels of one token, still as pairs of 16-bit numbers.
template <int N>
struct alignas(2 * N) Channels {
  std::uint32_t pairs[N / 2];

  template <class T>
  [[nodiscard]] FOVEA_INLINE float get(int index) const {
    const float2 pair = unpack_pair<T>(pairs[index / 2]);
    return index % 2 == 0 ? pair.x : pair.y;
  }
};

class Source {
 public:
  /// With an `order`, tokens are asked for by their slots.
  Source(const View& view, const detail::Shape& shape, const int* order = nullptr)
      : view_(view),
        order_(order),
        head_dim_(static_cast<int>(shape.head_dim)),
        vectorized_(is_vectorized(view, shape.head_dim, 16)) {}

  /// Fills `out[i]` with `N` channels from `where(i)`, a (token, channel) pair. A negative token
  /// and channels past the head size read as zero. All loads are in flight together.
  template <int N, int Count, class Where>
  FOVEA_INLINE void load(Channels<N> (&out)[Count], int batch, int head, Where where) const {
    const auto* first =
        static_cast<const std::uint16_t*>(view_.data) + view_.offset(batch, 0, head);
    int tokens[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) tokens[i] = where(i).x;
    if (order_ != nullptr) {
#pragma unroll
      for (int& token : tokens) token = token < 0 ? token : __ldg(order_ + token);
    }
    if (vectorized_) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const int token = tokens[i];
        const int channel = where(i).y;
        const std::uint16_t* from = first + token * view_.token_stride + channel;
        out[i] = {};
        if (token >= 0 && channel < head_dim_) out[i] = *reinterpret_cast<const Channels<N>*>(from);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int token = tokens[i];
      const int channel = where(i).y;
      out[i] = {};
      if (token >= 0) {
        out[i] = gather<N>(first + token * view_.token_stride + channel * view_.channel_stride,
                           view_.channel_stride, head_dim_ - channel);
      }
    }
  }

 private:
  /// Rare, so it stays out of line and the common path stays short.
  template <int N>
  static __device__ __noinline__ Channels<N> gather(const std::uint16_t* from, std::int64_t stride,
                                                    int available) {
    Channels<N> out{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < available) out.pairs[i / 2] |= std::uint32_t{from[i * stride]} << (16 * (i % 2));
    }
    return out;
  }

  View view_;
  const int* order_;
  int head_dim_;
  bool vectorized_;
};

/// Which part of a [batch, part, head] grid a thread block has. Heads vary fastest: they are
/// neighbours in the usual layout, so blocks that run together read whole rows of memory.
struct GridPosition {
  int batch, part, head;
  /// Counts heads over batch entries.
  std::int64_t flat_head;

  FOVEA_INLINE GridPosition(unsigned index, int parts, int heads)
      : batch(static_cast<int>(index / heads / parts)),
        part(static_cast<int>(index / heads % parts)),
        head(static_cast<int>(index % heads)),
        flat_head(std::int64_t{batch} * heads + head) {}
};

/// Calls `use.operator()<T, D>()` with the element type and the padded head size.
template <class Use>
void with_type_and_head_dim(const KvFormat& format, Use use) {
  with_head_dim(format.head_dim, [&]<int D>() {
    if (format.dtype == DType::kFloat16) return use.template operator()<__half, D>();
    return use.template operator()<__nv_bfloat16, D>();
  });
}

}  // namespace fovea::cuda

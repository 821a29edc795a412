// Reads the caller's Q, K or V as 16-bit numbers, whatever its strides, alignment and pages.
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
  Source(const View& view, const detail::Shape& shape, const SlotOrder& order = {})
      : view_(view),
        order_(order),
        head_dim_(static_cast<int>(shape.head_dim)),
        dtype_(view.dtype),
        vectorized_(view.dtype != DType::kFloat8E4M3 && is_vectorized(view, shape.head_dim, 16)) {}

  /// Finds each batch entry's tokens through `map`, and widens E4M3 to `dtype`.
  [[nodiscard]] Source through(const detail::KeyMap& map, DType dtype) const {
    Source source = *this;
    source.map_ = map;
    source.dtype_ = dtype;
    return source;
  }

  /// Fills `out[i]` with `N` channels from `where(i)`, a (token, channel) pair. A negative token
  /// and channels past the head size read as zero. All loads are in flight together. A kernel that
  /// never has a map saves registers by saying so.
  template <bool Mapped = true, int N, int Count, class Where>
  FOVEA_INLINE void load(Channels<N> (&out)[Count], int batch, int head, Where where) const {
    int tokens[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) tokens[i] = where(i).x;
    if (order_.exists()) {
      const int* order = order_.of(batch, head);
#pragma unroll
      for (int& token : tokens) token = token < 0 ? token : __ldg(order + token);
    }
    const auto offset = [&](int token) {
      const auto place = Mapped ? map_.place(batch, token) : detail::KeyPlace{batch, token};
      return view_.offset(place.page, place.slot, head);
    };
    const auto load_rows = [&](auto row) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const int channel = where(i).y;
        out[i] = {};
        if (tokens[i] >= 0 && channel < head_dim_) out[i] = row(tokens[i], channel);
      }
    };
    const auto* data = static_cast<const std::uint16_t*>(view_.data);
    if (!vectorized_) {
      load_rows([&](int token, int channel) {
        return gather<N>(view_.data, offset(token) + channel * view_.channel_stride,
                         view_.channel_stride, head_dim_ - channel, view_.dtype, dtype_);
      });
    } else if (Mapped && map_.table != nullptr) {
      load_rows([&](int token, int channel) {
        return *reinterpret_cast<const Channels<N>*>(data + offset(token) + channel);
      });
    } else {
      const std::uint16_t* first = data + offset(0);
      load_rows([&](int token, int channel) {
        return *reinterpret_cast<const Channels<N>*>(first + token * view_.token_stride + channel);
      });
    }
  }

  /// Likewise for rows of several heads, without a map or an order.
  template <int N, int Count>
  FOVEA_INLINE void load_heads(Channels<N> (&out)[Count], int batch, auto head, auto where) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto [token, channel] = where(i);
      const std::int64_t offset =
          view_.offset(batch, token, head(i)) + channel * view_.channel_stride;
      out[i] = {};
      if (token < 0 || channel >= head_dim_) continue;
      out[i] = vectorized_ ? *reinterpret_cast<const Channels<N>*>(
                                 static_cast<const std::uint16_t*>(view_.data) + offset)
                           : gather<N>(view_.data, offset, view_.channel_stride,
                                       head_dim_ - channel, view_.dtype, dtype_);
    }
  }

 private:
  /// Rare, so it stays out of line and the common path stays short.
  template <int N>
  static __device__ __noinline__ Channels<N> gather(const void* data, std::int64_t offset,
                                                    std::int64_t stride, int available,
                                                    DType stored, DType wanted) {
    Channels<N> out{};
    const auto read = [&](auto bits_at) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < available) out.pairs[i / 2] |= bits_at(offset + i * stride) << (16 * (i % 2));
      }
    };
    if (stored == wanted) {
      read([&](std::int64_t i) {
        return std::uint32_t{static_cast<const std::uint16_t*>(data)[i]};
      });
    } else {
      read([&](std::int64_t i) {
        const auto x = static_cast<float>(static_cast<const __nv_fp8_e4m3*>(data)[i]);
        return wanted == DType::kFloat16 ? pack_pair<__half>(x, 0) : pack_pair<__nv_bfloat16>(x, 0);
      });
    }
    return out;
  }

  View view_;
  detail::KeyMap map_{};
  SlotOrder order_;
  int head_dim_;
  DType dtype_;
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

  /// For a grid of one batch entry, in which each of several requests has the parts from
  /// `first_part(request)` on. The part becomes negative if it lies before them all.
  FOVEA_INLINE void find_request(int requests, int heads, auto first_part) {
    for (int end = requests; end - batch > 1;) {
      const int middle = (batch + end) / 2;
      if (first_part(middle) <= part) {
        batch = middle;
      } else {
        end = middle;
      }
    }
    part -= first_part(batch);
    flat_head = std::int64_t{batch} * heads + head;
  }

  FOVEA_INLINE void find_request(const Shelf& shelf, int heads) {
    find_request(shelf.requests, heads, [&](int index) { return shelf.firsts[index] / kBlock; });
  }
};

/// Calls `use.operator()<T>()` with the element type of 16-bit inputs.
template <class Use>
void with_input_type(DType dtype, Use use) {
  if (dtype == DType::kFloat16) return use.template operator()<__half>();
  return use.template operator()<__nv_bfloat16>();
}

/// Calls `use.operator()<T, D>()` with the element type and the padded head size.
template <class Use>
void with_type_and_head_dim(const KvFormat& format, Use use) {
  with_head_dim(format.head_dim, [&]<int D>() {
    with_input_type(format.dtype, [&]<class T>() { use.template operator()<T, D>(); });
  });
}

/// The same, for the head sizes of sparse attention alone.
template <class Use>
void with_sparse_type_and_head_dim(const KvFormat& format, Use use) {
  with_type_and_head_dim(format, [&]<class T, int D>() {
    if constexpr (D <= kMaxSparseHeadDim) use.template operator()<T, D>();
  });
}

}  // namespace fovea::cuda

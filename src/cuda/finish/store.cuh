// The end of the attention loop: a thread's finished rows go to the caller's tensors.
#pragma once

#include "cuda/attend/fragment.cuh"
#include "cuda/attend/key_walk.cuh"

namespace fovea::cuda {

struct StoreParams {
  detail::Result result;
  int head_dim;
  /// The output is 16-bit, and `is_vectorized` holds for it at 8 bytes.
  bool vectorized;
};

/// Neighbouring lanes trade pairs, so that four lanes write one whole 32-byte sector.
template <class T, int N>
FOVEA_INLINE void store_vectorized(const float (&values)[N], int row, T* to, int channels) {
  const int own = first_column();
  const bool odd = (own & 2) != 0;
  const int first = odd ? own + 6 : own;
#pragma unroll
  for (int column = 0; column < N / 2; column += 4) {
    const int i = value_at(row, column);
    const std::uint32_t left = pack_pair<T>(values[i], values[i + 1]);
    const std::uint32_t right = pack_pair<T>(values[i + 4], values[i + 5]);
    const std::uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
    if (first + 4 * column < channels) {
      *reinterpret_cast<uint2*>(to + first + 4 * column) = {odd ? traded : left,
                                                            odd ? right : traded};
    }
  }
}

template <class T, int N>
FOVEA_INLINE void store_strided(const float (&values)[N], int row, T* to, int channels,
                                std::int64_t stride) {
  const int first = first_column();
  to += first * stride;
#pragma unroll
  for (int column = 0; column < N / 2; ++column) {
    if (column_offset(column) < channels - first) {
      *to = static_cast<T>(values[value_at(row, column)]);
    }
    to += column % 2 == 0 ? stride : 7 * stride;
  }
}

/// Writes `value(i)` for the thread's `N` values of the tile's slice, and the LSE, which is given
/// in log2 units. It goes a piece at a time, which bounds the registers that `value`'s loads take.
template <int N, class Value>
FOVEA_INLINE void store_rows(const StoreParams& p, const Tile& tile, const PerRow& lse,
                             Value value) {
  constexpr int kPiece = 16;
  const View& out = p.result.out;
  const int token = tile.first_row + first_row();
  const bool real[2] = {token < tile.first_row + tile.rows, token + 8 < tile.first_row + tile.rows};
  if (p.result.lse.data != nullptr && tile.slice == 0 && first_column() == 0) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (real[row])
        p.result.lse.at(tile.batch, token + 8 * row, tile.head) = lse[row] * detail::kLn2;
    }
  }
  const std::int64_t offset = out.offset(tile.batch, token, tile.head);
#pragma unroll
  for (int first = 0; first < N; first += kPiece) {
    float piece[kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece[i] = value(first + i);
    const int channel = 2 * (tile.slice * N + first);
    with_float_type(out.dtype, [&]<class T>(T) {
      const auto each_row = [&](auto store) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          T* to = static_cast<T*>(out.data) + offset + 8 * row * out.token_stride;
          store(row, to, real[row] ? p.head_dim - channel : 0);
        }
      };
      if constexpr (sizeof(T) == 2) {
        if (p.vectorized) {
          return each_row([&](int row, T* to, int channels) {
            store_vectorized(piece, row, to + channel, channels);
          });
        }
      }
      each_row([&](int row, T* to, int channels) {
        store_strided(piece, row, to + channel * out.channel_stride, channels, out.channel_stride);
      });
    });
  }
}

}  // namespace fovea::cuda

// The end of the attention loop: a thread's finished rows go to the caller's tensors.
#pragma once

#include "cuda/attend/fragment.cuh"
#include "cuda/attend/key_walk.hpp"
#include "cuda/finish/gates.cuh"

namespace fovea::cuda {

struct StoreParams {
  detail::Result result;
  int head_dim;
  /// The output is 16-bit, and `is_vectorized` holds for it at 8 bytes.
  bool vectorized;
  Factor scale;
  detail::SinksView sinks;
  /// How many tokens apart the splits' results lie.
  int split_tokens;
  /// Only a walk along routes has these: the token in each slot, and VSA's gates.
  SlotOrder order;
  GateParams gates;
};

/// Takes the head's sink into `lse`, which is in log2 units. Returns what multiplies each row: the
/// output's scale, times the keys' share of the softmax.
template <bool Routed>
FOVEA_INLINE PerRow add_sink(const StoreParams& p, const Tile& tile, PerRow& lse) {
  if constexpr (Routed) return {1, 1};
  const float scale = p.scale.get();
  PerRow gain{scale, scale};
  if (p.sinks.data == nullptr || tile.split != 0) return gain;
  const float sink = detail::mask_bias(p.sinks.data[tile.head * p.sinks.stride]);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float top = fmaxf(fmaxf(lse[row], sink), detail::kNoScore);
    const float of_keys = fast_exp2(lse[row] - top);
    const float total = of_keys + fast_exp2(sink - top);
    gain[row] *= total == 0 ? 0 : __fdividef(of_keys, total);
    lse[row] = top + __log2f(total);
  }
  return gain;
}

/// The usual output. It takes no branch, since a short walk spends much of its time here.
template <int N, class Value>
FOVEA_INLINE void store_vectorized(const StoreParams& p, const View& out, const Tile& tile,
                                   const int (&tokens)[2], Value value) {
  const bool odd = trades_first_pair();
  const bool half = out.dtype == DType::kFloat16;
  const int first = 2 * tile.slice * N + first_traded_column();
  std::uint16_t* to[2];
  int channels[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    to[row] = static_cast<std::uint16_t*>(out.data) +
              out.offset(tile.batch, tokens[row], tile.head) + first;
    channels[row] = tokens[row] >= 0 ? p.head_dim - first : 0;
  }
  const auto pack = [&](int i) {
    const float a = value(i);
    const float b = value(i + 1);
    return half ? pack_pair<__half>(a, b) : pack_pair<__nv_bfloat16>(a, b);
  };
#pragma unroll
  for (int column = 0; column < N / 2; column += 4) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t left = pack(value_at(row, column));
      const std::uint32_t right = pack(value_at(row, column + 2));
      const std::uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      const uint2 four{odd ? traded : left, odd ? right : traded};
      if (4 * column < channels[row]) *reinterpret_cast<uint2*>(to[row] + 4 * column) = four;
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

/// The LSE is given in log2 units. Here and below, a negative token is not written.
FOVEA_INLINE void store_lse(const StoreParams& p, const Tile& tile, const int (&tokens)[2],
                            const PerRow& lse) {
  if (p.result.lse.data == nullptr || tile.slice != 0 || first_column() != 0) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (tokens[row] < 0) continue;
    p.result.lse.at(tile.batch, tokens[row], tile.head) = lse[row] * detail::kLn2;
  }
}

/// Writes `value(i)` for the thread's `N` values of the tile's slice.
template <int N, class Value>
FOVEA_INLINE void store_values(const StoreParams& p, const View& out, bool vectorized,
                               const Tile& tile, const int (&tokens)[2], Value value) {
  if (vectorized) return store_vectorized<N>(p, out, tile, tokens, value);
  // A piece at a time, which bounds the registers that `value`'s loads take.
  constexpr int kPiece = 16;
  const std::int64_t offset = out.offset(tile.batch, 0, tile.head);
#pragma unroll
  for (int first = 0; first < N; first += kPiece) {
    float piece[kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece[i] = value(first + i);
    const int channel = 2 * (tile.slice * N + first);
    with_float_type(out.dtype, [&]<class T>(T) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        T* to = static_cast<T*>(out.data) + offset + tokens[row] * out.token_stride;
        store_strided(piece, row, to + channel * out.channel_stride,
                      tokens[row] >= 0 ? p.head_dim - channel : 0, out.channel_stride);
      }
    });
  }
}

/// A warp fetches what `store_rows` will read for a routed tile, since all its warpgroups would
/// wait.
FOVEA_INLINE void prefetch_rows(const StoreParams& p, const Tile& tile) {
  const Gates& gates = p.gates.gates;
  const auto own = static_cast<int>(thread_index() % kWarp);
  if (!p.order.exists()) return;
#pragma unroll 1
  for (int row = own; row < tile.rows; row += kWarp) {
    const int* slot = p.order.of(tile.batch, tile.head) + tile.first_row + row;
    prefetch_near(slot);
    if (gates.coarse_gate.data == nullptr && gates.fine_gate.data == nullptr) continue;
    const int token = *slot;
    const auto fetch = [&](const View& gate) {
      if (gate.data == nullptr || token < 0 || !p.gates.vectorized) return;
      const auto* from =
          static_cast<const std::uint16_t*>(gate.data) + gate.offset(tile.batch, token, tile.head);
      prefetch_far(from);
      prefetch_far(from + p.head_dim - 1);
    };
    fetch(gates.coarse_gate);
    fetch(gates.fine_gate);
  }
  if (gates.coarse_gate.data == nullptr) return;
#pragma unroll 1
  for (int row = 0; row < tile.rows; row += kBlock) {
    prefetch_near(static_cast<const float*>(gates.coarse.data) + min(4 * own, p.head_dim - 1) +
                  gates.coarse.offset(tile.batch, (tile.first_row + row) / kBlock, tile.head));
  }
}

/// Writes the thread's rows of a tile. `Routed` rows go back to their tokens, through the gates.
template <int N, bool Routed, class Value>
FOVEA_INLINE void store_rows(const StoreParams& p, const Tile& tile, const PerRow& lse,
                             Value value) {
  const int first = tile.first_row + (Routed ? 0 : tile.origin + tile.split * p.split_tokens);
  int tokens[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int index = first_row() + 8 * row;
    tokens[row] = index < tile.rows && p.result.out.data != nullptr ? first + index : -1;
  }
  if constexpr (Routed) {
#pragma unroll
    for (int& token : tokens) {
      if (token >= 0 && p.order.exists()) token = p.order.of(tile.batch, tile.head)[token];
    }
    store_lse(p, tile, tokens, lse);
    // A slice of 64 channels at a time, since the registers do not hold more with their gates.
    Tile part = tile;
#pragma unroll
    for (int slice = 0; slice < N / kPerBlock; ++slice) {
      part.slice = static_cast<std::int16_t>(slice);
      // It keeps the assembler from starting the next slice's loads early.
      __syncwarp();
      float values[kPerBlock];
#pragma unroll
      for (int i = 0; i < kPerBlock; ++i) values[i] = value(slice * kPerBlock + i);
      const View& ungated = p.gates.gates.ungated;
#pragma unroll 1
      for (bool gated = ungated.data == nullptr;; gated = true) {
        if (gated) apply_gates(values, p.gates, part, tokens, p.head_dim);
        store_values<kPerBlock>(p, gated ? p.result.out : ungated,
                                gated ? p.vectorized : p.gates.vectorized_ungated, part, tokens,
                                [&](int i) { return values[i]; });
        if (gated) break;
      }
    }
  } else {
    store_lse(p, tile, tokens, lse);
    store_values<N>(p, p.result.out, p.vectorized, tile, tokens, value);
  }
}

}  // namespace fovea::cuda

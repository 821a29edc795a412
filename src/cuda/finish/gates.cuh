// VSA's last step: blends a thread's finished rows with their tile's coarse term.
#pragma once

#include "cuda/attend/fragment.cuh"
#include "cuda/attend/key_walk.hpp"
#include "cuda/routed.hpp"

namespace fovea::cuda {

struct GateParams {
  Gates gates;
  /// `is_vectorized` holds at 8 bytes for each gate that there is.
  bool vectorized;
  /// Likewise for `Gates::ungated`.
  bool vectorized_ungated;
};

/// Of every 16 channels, a thread reads or writes the four from this one, and trades two of them
/// with its neighbour. Four lanes then cover one whole 32-byte sector.
FOVEA_INLINE bool trades_first_pair() { return (first_column() & 2) != 0; }
FOVEA_INLINE int first_traded_column() { return first_column() + (trades_first_pair() ? 6 : 0); }

/// A thread's `N` values of a gate. They are all fetched at once, since they come from DRAM.
template <int N>
class GateRows {
 public:
  /// A negative token, and a gate that is absent, read as zeros.
  FOVEA_INLINE GateRows(const View& gate, bool vectorized, const Tile& tile, const int (&tokens)[2],
                        int head_dim) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int channels = gate.data != nullptr && tokens[row] >= 0 ? head_dim : 0;
      const std::uint16_t* from = static_cast<const std::uint16_t*>(gate.data) +
                                  gate.offset(tile.batch, tokens[row], tile.head);
      const int first = 2 * N * tile.slice + first_traded_column();
      if (vectorized) {
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
          const int channel = first + 16 * unit;
          units_[row][unit] =
              channel < channels ? __ldcs(reinterpret_cast<const uint2*>(from + channel)) : uint2{};
        }
      } else {
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
          units_[row][unit] = gather(from, gate.channel_stride, first + 16 * unit, channels);
        }
      }
    }
  }

  /// Calls `use(i, gate)` for each of the thread's values.
  template <class Use>
  FOVEA_INLINE void each(bool is_half, Use use) const {
    const bool odd = trades_first_pair();
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i) {
      const uint2 unit = units_[i % 2][i / 2];
      const std::uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? unit.x : unit.y, 1);
      const auto use_pair = [&](int column, std::uint32_t pair) {
        const float2 two = is_half ? unpack_pair<__half>(pair) : unpack_pair<__nv_bfloat16>(pair);
        use(value_at(i % 2, column), two.x);
        use(value_at(i % 2, column + 1), two.y);
      };
      use_pair(i / 2 * 4, odd ? traded : unit.x);
      use_pair(i / 2 * 4 + 2, odd ? unit.y : traded);
    }
  }

 private:
  static constexpr int kUnits = N / 8;

  static FOVEA_INLINE uint2 gather(const std::uint16_t* from, std::int64_t stride, int first,
                                   int channels) {
    std::uint64_t four = 0;
#pragma unroll 1
    for (int i = 0; i < min(4, channels - first); ++i) {
      four |= std::uint64_t{from[(first + i) * stride]} << (16 * i);
    }
    return {static_cast<std::uint32_t>(four), static_cast<std::uint32_t>(four >> 32)};
  }

  uint2 units_[2][kUnits];
};

template <int N>
FOVEA_INLINE void apply_gates(float (&values)[N], const GateParams& p, const Tile& tile,
                              const int (&tokens)[2], int head_dim) {
  const Gates& gates = p.gates;
  if (gates.coarse_gate.data == nullptr && gates.fine_gate.data == nullptr) return;
  const GateRows<N> fine_gate(gates.fine_gate, p.vectorized, tile, tokens, head_dim);
  const GateRows<N> coarse_gate(gates.coarse_gate, p.vectorized, tile, tokens, head_dim);
  if (gates.fine_gate.data != nullptr) {
    fine_gate.each(gates.fine_gate.dtype == DType::kFloat16,
                   [&](int i, float gate) { values[i] *= gate; });
  }
  if (gates.coarse_gate.data == nullptr) return;
  const int first = 2 * N * tile.slice + first_column();
  const int block = tile.first_row / kBlock + own_block();
  const float* coarse = static_cast<const float*>(gates.coarse.data) + first +
                        gates.coarse.offset(tile.batch, block, tile.head);
  coarse_gate.each(gates.coarse_gate.dtype == DType::kFloat16, [&](int i, float gate) {
    const int offset = column_offset(own_column_of(i));
    values[i] = fmaf(gate, offset < head_dim - first ? __ldg(coarse + offset) : 0, values[i]);
  });
}

}  // namespace fovea::cuda

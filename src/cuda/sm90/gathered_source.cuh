// Copies of single tokens into the exact kernels' panels, each by a warp. They read what TMA
// cannot: pages of any size, E4M3 caches, and the queries of several heads.
#pragma once

#include "cuda/attend/params.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/panels.cuh"

namespace fovea::cuda::sm90 {

struct GatheredOperands {
  View q, k, v;
  detail::KeyMap k_map, v_map;
  Factor scale;
};

template <class T, Tiling Tiles>
struct GatheredSource : Panels<Tiles> {
  using Base = Panels<Tiles>;
  using Base::kPanelBytes;
  using P = Params<GatheredOperands>;
  using StepNotes = Notes<Tiles.blocks>;

  static constexpr bool kInPlace = false;
  /// See `Family::widens_to_fp16`.
  static constexpr bool kWidens = std::is_same_v<T, __half>;

  static GatheredOperands operands(const LoopInput& in) {
    return {.q = in.args.q,
            .k = in.args.k,
            .v = in.args.v,
            .k_map = in.args.k_map,
            .v_map = in.args.v_map,
            .scale = softmax_scale(in.problem, in.args)};
  }

  static FOVEA_INLINE bool is_fp8(const P& p) {
    return kWidens && p.operands.k.dtype == DType::kFloat8E4M3;
  }

  /// Copies the rows of a computing warp, whose own view of its tile is `tile`. It leaves in
  /// `units` what a unit of each row is then worth.
  static FOVEA_INLINE void load_queries(const P& p, const Tile& tile, int warp, std::uint8_t* rows,
                                        float* units) {
    const View& q = p.operands.q;
    const auto address = [&]<int Pass>() -> const void* {
      const int row = warp * kWarpRows + 4 * Pass + lane() / 8;
      if (row >= tile.rows) return nullptr;
      return static_cast<const T*>(q.data) +
             q.offset(tile.batch, tile.origin + tile.first_row + row, tile.head);
    };
    copy_rows<kWarpRows, Base::kPanels, kBoxBytes>(rows, address, p.store.head_dim);
    await_own_copies();
    __syncwarp();
    const bool converts = kWidens && q.dtype == DType::kBFloat16;
    const int row = lane() / 2;
    units[row] = converts ? to_halves(rows + row * kRowBytes + lane() % 2 * 64) : 1;
  }

  /// Starts to copy rows of 16-bit numbers. A pass takes four, with eight lanes to each, and
  /// `address` gives the lane's. A row without one, and the channels from `channels` on, become
  /// zeros.
  template <int Rows, int Count, int PanelBytes = kPanelBytes>
  static FOVEA_INLINE void copy_rows(std::uint8_t* rows, auto address, int channels) {
    const int unit = lane() % 8;
    each_index<Rows / 4>([&]<int Pass>() {
      const auto* from = static_cast<const std::uint8_t*>(address.template operator()<Pass>());
      const unsigned to = shared_address(rows) + unit_offset(Pass % 2 * 4 + lane() / 8, unit);
      each_index<Count>([&]<int Panel>() {
        copy_unit<Panel * PanelBytes + Pass / 2 * 8 * kRowBytes, 128 * Panel>(
            to, from + 16 * unit, from != nullptr && 64 * Panel + 8 * unit < channels);
      });
    });
  }

  /// The same for E4M3, which needs `widen` once it has landed.
  template <int Rows, int Count>
  static FOVEA_INLINE void copy_byte_rows(std::uint8_t* rows, auto address, int channels) {
    const int unit = lane() % 8;
    const unsigned to = shared_address(rows) + unit / 4 * kPanelBytes +
                        byte_offset(lane() / 8, unit / 4) + unit % 4 * 16;
    each_index<Rows / 4>([&]<int Pass>() {
      const auto* from = static_cast<const std::uint8_t*>(address.template operator()<Pass>());
      if (Count == 1 && unit >= 4) return;
      each_index<ceil_div(Count, 2)>([&]<int Pair>() {
        copy_unit<2 * Pair * kPanelBytes + 4 * Pass * kRowBytes, 128 * Pair>(
            to, from + 16 * unit, from != nullptr && 128 * Pair + 16 * unit < channels);
      });
    });
  }

  /// Eight rows of a panel at a time, with the loads of several such pieces ahead of their stores.
  template <int Rows, int Count>
  static FOVEA_INLINE void widen(std::uint8_t* rows) {
    constexpr int kPasses = Rows / 8, kPieces = Count * kPasses;
    constexpr int kAhead = Tiles.head_dim <= 128 ? 8 : 4;
    const int row = lane() / 4;
    const int unit = lane() % 4;
    const auto at = [&](int piece, int offset) -> uint4& {
      return *reinterpret_cast<uint4*>(rows + piece / kPasses * kPanelBytes +
                                       piece % kPasses * 8 * kRowBytes + offset);
    };
    uint4 bytes[kAhead];
    const auto load = [&](int piece) {
      bytes[piece % kAhead] = at(piece, byte_offset(row, piece / kPasses) + 16 * unit);
    };
    __syncwarp();
#pragma unroll
    for (int piece = 0; piece < kAhead; ++piece) load(piece);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 own = bytes[piece % kAhead];
      if (piece % kAhead == 0) __syncwarp();
      if (piece + kAhead < kPieces) load(piece + kAhead);
      at(piece, unit_offset(row, 2 * unit)) = widen_eight<T>(own.x, own.y);
      at(piece, unit_offset(row, 2 * unit + 1)) = widen_eight<T>(own.z, own.w);
    }
  }

 private:
  static FOVEA_INLINE int unit_offset(int row, int unit) {
    return row * kRowBytes + ((unit ^ row) & 7) * 16;
  }

  /// A row's 64 bytes of a panel land in one half of their place. Neighbours take different halves,
  /// and so different banks.
  static FOVEA_INLINE int byte_offset(int row, int panel) {
    return row * kRowBytes + ((row ^ panel) & 1) * 64;
  }

  /// Two lanes turn a bf16 query into fp16, each its half of every panel. A power of two brings its
  /// largest channel to 2^14, so no channel within 2^-31 of that loses a bit. Returns the inverse.
  static FOVEA_INLINE float to_halves(std::uint8_t* half_row) {
    const auto each_unit = [&](auto use) {
#pragma unroll 4
      for (int i = 0; i < 4 * Base::kPanels; ++i) {
        use(*reinterpret_cast<uint4*>(half_row + i / 4 * kBoxBytes + ((i + lane() / 2) & 3) * 16));
      }
    };
    float most = 0x1p-112F;
    each_unit([&](uint4 unit) {
      for (const std::uint32_t pair : {unit.x, unit.y, unit.z, unit.w}) {
        const float2 x = unpack_pair<__nv_bfloat16>(pair);
        most = fmaxf(most, fmaxf(fabsf(x.x), fabsf(x.y)));
      }
    });
    most = fminf(fmaxf(most, __shfl_xor_sync(kAllLanes, most, 1)), 0x1p127F);
    const float worth = power_of_two_below(most) * 0x1p-14F;
    const auto convert = [inverse = inverse_of_power(worth)](std::uint32_t pair) {
      const float2 x = unpack_pair<__nv_bfloat16>(pair);
      return pack_pair<__half>(x.x * inverse, x.y * inverse);
    };
    each_unit([&](uint4& unit) {
      const uint4 x = unit;
      unit = {convert(x.x), convert(x.y), convert(x.z), convert(x.w)};
    });
    return worth;
  }
};

}  // namespace fovea::cuda::sm90

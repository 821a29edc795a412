// TMA loads of prepared 8-bit blocks, each of which is one bulk copy.
#pragma once

#include "cuda/attend/prepared_blocks.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/cluster.cuh"

namespace fovea::cuda::sm90 {

template <PvFormat Pv, Tiling Tiles>
struct BlockSource
    : PreparedBlocks<Pv, Tiles.head_dim, Tiles.blocks, Tiles.routed, Tiles.sharers()> {
  using Base = BlockSource::PreparedBlocks;
  using Base::kKeyBlockBytes, Base::kValueBlockBytes;
  using P = Base::P;
  using KeyStep = Base::KeyStep;
  using Placed = Base::Placed;

  static constexpr Tiling kTiling = Tiles;
  static constexpr int kQueryBytes = kKeyBlockBytes;
  static constexpr int kKeyBytes = Tiles.blocks * kKeyBlockBytes;
  static constexpr int kValueBytes = Tiles.blocks * kValueBlockBytes;
  static constexpr int kOnesBytes = Pv == PvFormat::kFp8 ? kWeightRows * kBlock : 0;
  static constexpr bool kInPlace = false;

  /// Of one block of keys.
  static FOVEA_INLINE int scale_bytes(const P& p) {
    return (p.operands.shared_scales ? kBlock / kSharedScaleKeys : kBlock) * sizeof(float);
  }

  /// As `prefetch_rows`.
  static FOVEA_INLINE void prefetch_shifts(const P& p, const Tile& tile) {
    const auto row = static_cast<int>(thread_index() % kWarp * 8);
    if (row < tile.rows)
      prefetch_near(p.operands.shifts + Base::query_block(p, tile, 0) * kBlock + row);
  }

  static FOVEA_INLINE void load_queries(const P& p, const Tile& tile, int group, std::uint8_t* to,
                                        Barrier& done) {
    copy_bulk(to, Base::queries(p, tile, group), kQueryBytes, done);
    if constexpr (Tiles.routed) {
      const float* scales = p.operands.q.scales + Base::query_block(p, tile, group) * kBlock;
#pragma unroll
      for (int row = 0; row < kBlock; row += 8) prefetch_near(scales + row);
    }
  }

  static FOVEA_INLINE void load_keys(const P& p, const Placed& tile, const KeyStep& step,
                                     std::uint8_t* to, Base::StepNotes& notes, Barrier& done) {
    Cluster<Tiles>::fetch(step.blocks, [&](int i, int block, auto... multicast) {
      const QuantizedRows k = Base::keys(p, tile, step, block);
      copy_bulk(to + i * kKeyBlockBytes, k.blocks, kKeyBlockBytes, done, multicast...);
      copy_bulk(notes.scales + i * kBlock, k.scales, scale_bytes(p), done, multicast...);
    });
  }

  /// With `has_ones`, the stage still holds the rows of ones, which are then not loaded.
  static FOVEA_INLINE void load_values(const P& p, const Placed& tile, const KeyStep& step,
                                       std::uint8_t* to, Barrier& done, bool has_ones = false) {
    const int bytes = kValueBlockBytes - (has_ones ? kOnesBytes : 0);
    Cluster<Tiles>::fetch(step.blocks, [&](int i, int block, auto... multicast) {
      const std::uint8_t* from = Base::value_block(p, tile, step, block);
      if constexpr (Pv == PvFormat::k16Bit) {
        // A panel holds all the step's keys.
#pragma unroll
        for (int panel = 0; panel < Base::kChannels / 64; ++panel) {
          copy_bulk(to + (panel * Tiles.blocks + i) * kBoxBytes, from + panel * kBoxBytes,
                    kBoxBytes, done, multicast...);
        }
      } else {
        copy_bulk(to + i * kValueBlockBytes, from, bytes, done, multicast...);
      }
    });
  }
};

}  // namespace fovea::cuda::sm90

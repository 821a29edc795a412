// How the exact kernels' operands lie in shared memory.
#pragma once

#include "cuda/attend/key_walk.hpp"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {

template <Tiling Tiles>
struct Panels {
  static constexpr Tiling kTiling = Tiles;
  static constexpr int kKeys = Tiles.blocks * kBlock;
  /// Of V, in one tile.
  static constexpr int kChannels = std::min(Tiles.head_dim, kMaxSlice);
  static constexpr int kPanels = Tiles.head_dim / 64, kValuePanels = kChannels / 64;
  static constexpr int kPanelBytes = kKeys * kRowBytes;
  static constexpr int kQueryBytes = kPanels * kBoxBytes;
  static constexpr int kKeyBytes = kPanels * kPanelBytes;
  static constexpr int kValueBytes = kValuePanels * kPanelBytes;

  static FOVEA_INLINE int first_channel(const Tile& tile) {
    return Tiles.head_dim > kChannels ? tile.slice * kChannels : 0;
  }
};

}  // namespace fovea::cuda::sm90

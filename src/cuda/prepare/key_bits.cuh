// Which keys of a block there are.
#pragma once

#include "cuda/device.cuh"
#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// A bit to a token. A whole warp builds it.
struct KeyBits {
  std::uint64_t present, counted;

  FOVEA_INLINE KeyBits(const Keys& keys, int batch, int block) {
    const KeySpan span = keys.span(batch);
    const KeyRole low = keys.role(span, batch, block * kBlock + lane());
    const KeyRole high = keys.role(span, batch, block * kBlock + kWarp + lane());
    present = ballot(low != KeyRole::kDropped, high != KeyRole::kDropped);
    counted = ballot(low == KeyRole::kCounted, high == KeyRole::kCounted);
  }

  /// Lane l gives bits l and 32 + l.
  static FOVEA_INLINE std::uint64_t ballot(bool low, bool high) {
    return __ballot_sync(kAllLanes, low) | std::uint64_t{__ballot_sync(kAllLanes, high)} << 32;
  }
};

}  // namespace fovea::cuda

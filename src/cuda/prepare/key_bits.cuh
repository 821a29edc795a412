// Which keys, or queries, of a block there are.
#pragma once

#include "core/sparse/clusters.hpp"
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

/// Likewise. Queries that are padding are present, but must not steer the others of their block.
struct QueryBits {
  std::uint64_t present, counted;

  /// `parts` is null unless some queries may be padding.
  FOVEA_INLINE QueryBits(const SlotOrder& order, int tokens, const detail::Parts* parts, int batch,
                         int head, int block) {
    const auto holds_token = [&](int slot) {
      return slot < tokens && (!order.exists() || order.of(batch, head)[slot] >= 0);
    };
    present = KeyBits::ballot(holds_token(block * kBlock + lane()),
                              holds_token(block * kBlock + kWarp + lane()));
    const int real = parts != nullptr ? parts[batch].present - block * kBlock : 0;
    counted = real > 0 && real < kBlock ? (std::uint64_t{1} << real) - 1 : present;
  }
};

/// What the mean of `some` tokens weighs in that of `all`.
FOVEA_INLINE float share_of(int some, int all) {
  return static_cast<float>(some) / static_cast<float>(max(all, 1));
}

}  // namespace fovea::cuda

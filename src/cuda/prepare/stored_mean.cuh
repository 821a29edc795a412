// Rounding a smoothed 16-bit V leaves an error whose mean is not zero, and which averaging over
// many keys therefore does not remove. It is taken out of the offset that is added back.
#pragma once

#include "cuda/device.cuh"
#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// One block's part in the mean of a channel's stored values. The tally is an integer, so the order
/// of the blocks does not matter. Its low bits count them, which tells the last that it is.
class StoredMean {
 public:
  /// The block must have read the channel's offset by now.
  FOVEA_INLINE void add(unsigned long long& tally, float block_sum, int counted_keys) {
    share_ = __float2ll_rn(block_sum * (kUnits / static_cast<float>(max(counted_keys, 1))));
    before_ = static_cast<long long>(atomicAdd(&tally, (share_ << kCountBits) + 1));
  }

  FOVEA_INLINE void correct_if_whole(ValueChannel& channel, int blocks) const {
    if ((before_ & ((1 << kCountBits) - 1)) + 1 != blocks) return;
    channel.offset -= static_cast<float>((before_ >> kCountBits) + share_) / kUnits * channel.scale;
  }

 private:
  static constexpr int kCountBits = 24;
  static_assert(detail::kMaxTokens / kBlock <= 1 << kCountBits);
  /// The other 40 bits hold a mean of up to 448 in these.
  static constexpr float kUnits = 0x1p29F;

  long long share_ = 0, before_ = 0;
};

}  // namespace fovea::cuda

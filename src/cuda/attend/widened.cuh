// A step with an attention sink: a key that takes most of a row's weight and has a small value.
// The output then comes from weights below E4M3's range, so the warp multiplies this step in fp16.
#pragma once

#include "core/fp8_values.hpp"
#include "cuda/attend/fragment.cuh"
#include "cuda/prepared.hpp"
#include "cuda/ptx/mma.cuh"

namespace fovea::cuda {

/// Whether any row of the warp has a sink, given each thread's peaks and whether its keys include
/// one with a `small` value. `earlier` is the best score that shares the step's reference.
FOVEA_INLINE bool has_sink(const PerRow& peak, bool small, const PerRow& earlier) {
  bool found = false;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float others = fmaxf(quad_max(small ? detail::kNoScore : peak[row]), earlier[row]);
    found |= small && detail::is_sink(peak[row], others);
  }
  return any_lane(found);
}

FOVEA_INLINE PerRow widened_reference(const PerRow& peak) {
  return {fmaxf(quad_max(peak[0]) - detail::kWidenedWeight, detail::kNoScore),
          fmaxf(quad_max(peak[1]) - detail::kWidenedWeight, detail::kNoScore)};
}

/// Replaces the thread's `scores`, which are read times `factors`, by their weights. Both are the
/// bits of floats.
template <int Blocks>
FOVEA_INLINE void weigh_widened(std::uint32_t (&scores)[Blocks * kPerBlock],
                                const PerRow (&factors)[Blocks], const PerRow& reference) {
#pragma unroll
  for (int i = 0; i < Blocks * kPerBlock; ++i) {
    const float factor = factors[i / kPerBlock][row_of(i)];
    scores[i] =
        __float_as_uint(fast_exp2(fmaf(__uint_as_float(scores[i]), factor, -reference[row_of(i)])));
  }
}

/// Those weights in fp16, with the step's E4M3 values in shared memory.
template <int Channels, int Blocks>
class WidenedProduct {
 public:
  FOVEA_INLINE WidenedProduct(const std::uint32_t (&weights)[Blocks * kPerBlock],
                              const void* values) {
    const int own = static_cast<int>(thread_index() % kWarp);
    values_ = shared_address(values) + core_matrix_offset(own % 8, own / 8, kBlock);
#pragma unroll
    for (int i = 0; i < Blocks * kPerBlock; i += 2) {
      pairs_[i / 2] =
          pack_finite_halves(__uint_as_float(weights[i]), __uint_as_float(weights[i + 1]));
    }
  }

  /// Adds the product for the 8 channels from `8 * group`, or for the rows of ones after them.
  FOVEA_INLINE void add_to(float (&sums)[4], int group) const {
    constexpr int kBlockBytes = value_block_bytes(Channels, PvFormat::kFp8);
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      const auto bytes = Matrices::load(values_ + block * kBlockBytes + group * 8 * kBlock);
#pragma unroll
      for (int unit = 0; unit < 4; ++unit) {
        std::uint32_t halves[2];
        widen_fp8(bytes.of[unit], halves);
        mma<__half>(sums, pairs_ + 16 * block + 4 * unit, halves);
      }
    }
  }

 private:
  std::uint32_t pairs_[Blocks * kPerBlock / 2];
  unsigned values_;
};

}  // namespace fovea::cuda

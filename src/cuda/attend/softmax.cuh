// The online softmax on a thread's two rows, in log2 units.
//
// A key's weight is exp2(score - reference). The reference is raised, and the output so far scaled
// down, only when a weight would outgrow its number format: most steps do neither.
#pragma once

#include "core/fp8_values.hpp"
#include "cuda/attend/fragment.cuh"

namespace fovea::cuda {

/// log2 of the weights that a number format is given.
struct WeightRange {
  /// What a row's largest score gets when the reference is set.
  float fresh;
  float most;
  /// Rounding the reference of a huge score must not raise its weight, which would overflow.
  bool tight = false;

  [[nodiscard]] FOVEA_INLINE float reference_for(float top) const {
    return tight ? __fsub_ru(top, fresh) : top - fresh;
  }
};

/// Each row's largest `score * factor` in this thread, for each block's factors, none negative.
/// It is NaN if a score is, so that no step with a NaN is skipped.
template <int Blocks>
FOVEA_INLINE PerRow peak_of(const float (&scores)[Blocks * kPerBlock],
                            const PerRow (&factors)[Blocks]) {
  PerRow peak;
#pragma unroll
  for (int block = 0; block < Blocks; ++block) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float* of_block = scores + block * kPerBlock;
      float most = of_block[value_at(row, 0)];
#pragma unroll
      for (int column = 1; column < kPerBlock / 2; ++column) {
        most = max_or_nan(most, of_block[value_at(row, column)]);
      }
      most = __fmul_rn(most, factors[block][row]);
      peak[row] = block == 0 ? most : max_or_nan(peak[row], most);
    }
  }
  return peak;
}

/// A row's largest score in this thread, or 0 if that is more. The scores are floats or their bits:
/// those that are not negative are ordered like integers, which have a three-way maximum.
template <class Score, int N>
FOVEA_INLINE float largest_by_bits(const Score (&scores)[N], int row) {
  const auto at = [&](int column) {
    return __builtin_bit_cast(int, scores[value_at(row, column)]);
  };
  int most = 0;
#pragma unroll
  for (int column = 0; column < N / 2; column += 2) {
    most = __vimax3_s32(most, at(column), at(column + 1));
  }
  return __int_as_float(most);
}

/// exp2 is fed `score * factor - reference` from one FMA, whose product is not rounded as the
/// reference was. The two differ by enough to matter only in scores beyond this.
constexpr float kHuge = 1024;

FOVEA_INLINE bool is_huge(const PerRow& peak) {
  return any_lane(fmaxf(fabsf(peak[0]), fabsf(peak[1])) > kHuge);
}

/// The weights and weighted values of a run of keys, relative to `reference`.
template <int Values, int Registers = Values>
struct RunningSum {
  /// The first `Values` are the output; a format may use the rest for other sums.
  float out[Registers];
  PerRow reference;
  PerRow weight;

  FOVEA_INLINE RunningSum() : out{}, reference{detail::kNoScore, detail::kNoScore}, weight{} {}

  FOVEA_INLINE void clear() { *this = RunningSum(); }

  /// Starts anew, with `room(row, top)` above what the row's largest score `top` needs. The next
  /// product must overwrite `out`.
  template <class Room>
  FOVEA_INLINE void restart(const PerRow& peak, WeightRange range, Room room) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top = quad_max(peak[row]);
      reference[row] = fmaxf(range.reference_for(top) + room(row, top), detail::kNoScore);
      weight[row] = 0;
    }
  }

  /// Raises the reference if any row of the warp needs it for a step with these peaks.
  FOVEA_INLINE void admit(const PerRow& peak, WeightRange range) {
    if (!any_lane(fmaxf(peak[0] - reference[0], peak[1] - reference[1]) > range.most)) return;
    PerRow shrink;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(reference[row], range.reference_for(quad_max(peak[row])));
      shrink[row] = fast_exp2(reference[row] - raised);
      reference[row] = raised;
      weight[row] *= shrink[row];
    }
#pragma unroll
    for (int i = 0; i < Registers; ++i) out[i] *= shrink[row_of(i)];
  }
};

/// Turns four INT8 products of one row into their weights' E4M3 bytes, without an exponential.
///
/// The byte is nearly an affine function of the product (see `kByteOfOne`). One FMA applies it, and
/// one instruction rounds, clamps and packs two.
class ByteWeights {
 public:
  /// The products come added to this float's bits, and so to its value: 256 channels stay below
  /// 2^22.
  static constexpr float kShift = 0x1.8p23F;

  /// Above `kMostByteFactor`, the rounding of `kShift * factor` would show in the byte.
  FOVEA_INLINE ByteWeights(float factor, float reference)
      : slope_(factor * 8),
        intercept_(fmaf(slope_, -kShift, fmaf(reference, -8, detail::kByteOfOne))) {}

  FOVEA_INLINE std::uint32_t operator()(std::uint32_t a, std::uint32_t b, std::uint32_t c,
                                        std::uint32_t d) const {
    std::uint32_t bytes = 0;
    asm("{.reg .b32 high;"
        " cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
        " cvt.pack.sat.u8.s32.b32 %0, %2, %1, high;}"
        : "=r"(bytes)
        : "r"(byte(a)), "r"(byte(b)), "r"(byte(c)), "r"(byte(d)));
    return bytes;
  }

 private:
  [[nodiscard]] FOVEA_INLINE int byte(std::uint32_t product) const {
    return __float2int_rn(fmaf(__uint_as_float(product), slope_, intercept_));
  }

  float slope_, intercept_;
};

}  // namespace fovea::cuda

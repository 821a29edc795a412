// The backward loop's matrix products. A tile's tokens are their rows, and a step's their columns.
#pragma once

#include "cuda/sm90/backward/shared_memory.cuh"

namespace fovea::cuda::sm90::backward {

/// A thread's share of a block against a step, in fp32 and as an operand.
using Scores = float[kPerBlock];
using Packed = std::uint32_t[kPerBlock / 2];

template <class T>
FOVEA_INLINE void pack(Packed& packed, const Scores& scores) {
#pragma unroll
  for (int i = 0; i < kPerBlock / 2; ++i)
    packed[i] = pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
  pin(packed);
}

/// A block's first or second operand in shared memory, to be summed over its channels or its
/// tokens.
template <int D>
class Operands {
 public:
  FOVEA_INLINE explicit Operands(const void* block)
      : descriptor_(Descriptor::swizzled(block, kPanelBytes, strip_bytes(D))) {}

  /// The `i`th 16 of them.
  [[nodiscard]] FOVEA_INLINE std::uint64_t channels(int operand, int i) const {
    return descriptor_.at(unit_offset(D, 0, operand, 2 * i));
  }
  [[nodiscard]] FOVEA_INLINE std::uint64_t tokens(int operand, int i) const {
    return descriptor_.at(unit_offset(D, 16 * i, operand, 0));
  }

 private:
  Descriptor descriptor_;
};

template <class T, class ForBf16, class ForFp16>
using ForType = std::conditional_t<std::is_same_v<T, __half>, ForFp16, ForBf16>;

constexpr auto kK = gmma::Major::K;
constexpr auto kMN = gmma::Major::MN;

/// Starts the scores, with operand 0, or the gradients of the weights, with operand 1.
template <class T, int D>
FOVEA_INLINE void start_scores(Scores& scores, const Operands<D>& tile, const Operands<D>& step,
                               int operand) {
  using Op = ForType<T, gmma::MMA_64x64x16_F32BF16BF16_SS<kK, kK>,
                     gmma::MMA_64x64x16_F32F16F16_SS<kK, kK>>;
  start_wgmma([&] {
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      wgmma<Op>(scores, i > 0, tile.channels(operand, i), step.channels(operand, i));
    }
  });
}

/// Starts to add the step's tokens of one operand to `sums`, each times its column of `factors`.
template <class T, int D>
FOVEA_INLINE void start_sums(float (&sums)[D / 2], const Packed& factors, const Operands<D>& step,
                             int operand) {
  using Op = Pick<D / 128,
                  ForType<T, gmma::MMA_64x64x16_F32BF16BF16_RS<kK, kMN>,
                          gmma::MMA_64x64x16_F32F16F16_RS<kK, kMN>>,
                  ForType<T, gmma::MMA_64x128x16_F32BF16BF16_RS<kK, kMN>,
                          gmma::MMA_64x128x16_F32F16F16_RS<kK, kMN>>>;
  start_wgmma([&] {
#pragma unroll
    for (int i = 0; i < kBlock / 16; ++i) {
      const std::uint32_t* a = factors + 4 * i;
      wgmma<Op>(sums, true, a[0], a[1], a[2], a[3], step.tokens(operand, i));
    }
  });
}

}  // namespace fovea::cuda::sm90::backward

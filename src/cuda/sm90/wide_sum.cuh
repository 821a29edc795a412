// The value product in 16 bits.
#pragma once

#include "cuda/attend/wide_softmax.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace fovea::cuda::sm90 {

template <class T, int Channels, int Keys, bool High = false>
class WideSum : public WideSoftmax<T, Channels, Keys, High> {
  static constexpr auto kK = gmma::Major::K;
  static constexpr auto kMN = gmma::Major::MN;
  using ValueOp =
      Pick<2 * (Channels / 128) + (std::is_same_v<T, __half> ? 1 : 0),
           gmma::MMA_64x64x16_F32BF16BF16_RS<kK, kMN>, gmma::MMA_64x64x16_F32F16F16_RS<kK, kMN>,
           gmma::MMA_64x128x16_F32BF16BF16_RS<kK, kMN>, gmma::MMA_64x128x16_F32F16F16_RS<kK, kMN>,
           gmma::MMA_64x256x16_F32BF16BF16_RS<kK, kMN>, gmma::MMA_64x256x16_F32F16F16_RS<kK, kMN>>;

 public:
  using Weights = WideSoftmax<T, Channels, Keys, High>::Weights;
  static constexpr int kPanelBytes = Keys * kRowBytes;

  /// The fp32 accumulator needs no relief, so one stretch spans the walk.
  static FOVEA_INLINE int stretch(const auto& /*p*/, const Tile& /*tile*/) {
    return detail::kMaxTokens;
  }
  FOVEA_INLINE void end_step(unsigned /*flags*/) {}

  FOVEA_INLINE void add_values(Weights& weights, const void* values, unsigned flags) {
    const bool opens_stretch = (flags & kOpensStretch) != 0;
    const auto v = Descriptor::swizzled(values, kPanelBytes);
    pin(weights);
    pin(this->out);
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < Keys / 16; ++i) {
        const std::uint32_t* w = weights + 4 * i;
        wgmma<ValueOp>(this->out, i > 0 || !opens_stretch, w[0], w[1], w[2], w[3],
                       v.at(i * 16 * kRowBytes));
      }
    });
    await_wgmma(this->out);
  }
};

}  // namespace fovea::cuda::sm90

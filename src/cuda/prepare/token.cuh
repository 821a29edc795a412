// One token of Q or K on its way to 8 bits, held by four neighbouring lanes.
#pragma once

#include "cuda/prepare/source.cuh"

namespace fovea::cuda {

/// A thread block quantises one block of tokens.
constexpr int kTokenThreads = 4 * kBlock;

template <class T, int D>
class Token {
 public:
  /// This thread's token within the block.
  static FOVEA_INLINE int index() { return static_cast<int>(threadIdx.x) / 4; }

  /// A negative `token` is all zeros. Its `D` channels are also left in `copy`, if that is given.
  FOVEA_INLINE Token(const Source& source, const GridPosition& at, int token,
                     Channels<8>* copy = nullptr) {
    Channels<8> units[kValues / 8];
    source.load(units, at.batch, at.head, [&](int i) { return int2{token, channel(8 * i)}; });
#pragma unroll
    for (int i = 0; i < kValues && copy != nullptr; i += 8) copy[channel(i) / 8] = units[i / 8];
#pragma unroll
    for (int i = 0; i < kValues; ++i) x_[i] = units[i / 8].template get<T>(i % 8);
  }

  FOVEA_INLINE void subtract(const float* vector) {
    each_with(vector, [](float& x, float y) { x -= y; });
  }

  FOVEA_INLINE float dot(const float* vector) {
    float sum = 0;
    each_with(vector, [&](float x, float y) { sum = fmaf(x, y, sum); });
    return quad_sum(sum);
  }

  /// Multiplies by a signed Hadamard matrix, which lengthens the vector by sqrt(D).
  FOVEA_INLINE void rotate() {
    // The lane's bits and the index's bits of a channel never meet in `rotation_sign`.
    const float lane_sign = detail::rotation_sign(channel(0));
#pragma unroll
    for (int i = 0; i < kValues; ++i) x_[i] *= lane_sign * detail::rotation_sign(channel(i, 0));
#pragma unroll
    for (int bit = 1; bit < kValues; bit *= 2) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if ((i & bit) != 0) continue;
        const float other = x_[i | bit];
        x_[i | bit] = x_[i] - other;
        x_[i] += other;
      }
    }
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const float sign = (lane() & bit) != 0 ? -1 : 1;
#pragma unroll
      for (float& x : x_) x = fmaf(x, sign, __shfl_xor_sync(kAllLanes, x, bit));
    }
  }

  /// The largest absolute value, or NaN if one is not finite.
  [[nodiscard]] FOVEA_INLINE float magnitude() const {
    float most = 0;
#pragma unroll
    for (const float x : x_) most = max_or_nan(most, fabsf(x));
    most = over_quad(most, [](float a, float b) { return max_or_nan(a, b); });
    return most < INFINITY ? most : NAN;
  }

  static FOVEA_INLINE float scale_for(float magnitude, QkFormat format) {
    return max_or_nan(magnitude, detail::kLeastMagnitude) * (1 / detail::largest_code(format));
  }

  /// Stores the token, divided by `scale`, as `row` of `block`. The channels land in the order in
  /// which the lanes hold them: Q and K agree on it, so their product is unchanged.
  FOVEA_INLINE void store(std::uint8_t* block, int row, float scale, QkFormat format) const {
    const float inverse = __frcp_rn(scale);
    const auto store_as = [&](auto pack) {
#pragma unroll
      for (int unit = 0; unit < kValues / 16; ++unit) {
        const auto word = [&](int i) {
          const float* x = x_ + 16 * unit + 4 * i;
          return pack(x[0] * inverse, x[1] * inverse, x[2] * inverse, x[3] * inverse);
        };
        *reinterpret_cast<uint4*>(block + core_matrix_offset(row, 4 * unit + lane() % 4, D)) = {
            word(0), word(1), word(2), word(3)};
      }
    };
    if (format == QkFormat::kInt8) {
      store_as([](auto... x) { return pack_int8(x...); });
    } else {
      store_as([](auto... x) { return pack_fp8(x...); });
    }
  }

 private:
  static constexpr int kValues = D / 4;

  /// The channel of a lane's value `i`. The four lanes read 64 contiguous bytes at a time.
  static FOVEA_INLINE int channel(int i, int quad_lane = lane() % 4) {
    return i / 8 * 32 + quad_lane * 8 + i % 8;
  }

  template <class Use>
  FOVEA_INLINE void each_with(const float* vector, Use use) {
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float4 y = __ldg(reinterpret_cast<const float4*>(vector + channel(i)));
      use(x_[i], y.x);
      use(x_[i + 1], y.y);
      use(x_[i + 2], y.z);
      use(x_[i + 3], y.w);
    }
  }

  static FOVEA_INLINE std::uint32_t pack_int8(float a, float b, float c, float d) {
    std::uint32_t bytes = 0;
    asm("{.reg .b32 high;"
        " cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;"
        " cvt.pack.sat.s8.s32.b32 %0, %2, %1, high;}"
        : "=r"(bytes)
        : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)),
          "r"(__float2int_rn(d)));
    return bytes;
  }

  float x_[kValues];
};

}  // namespace fovea::cuda

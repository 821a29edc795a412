// A panel's worth of queries or keys, channel by channel. In this order rotating, scaling and
// packing all work on whole vectors of tokens.
#pragma once

#include "cpu/rows.hpp"

namespace fovea::cpu {

/// One number for each token of a panel.
using PerToken = std::array<float, kPanel>;

/// Encodes `depth` rows of `kPanel` floats as the rows of a panel, or of `Tile::queries`.
template <class Codec>
void pack(const float* source, std::ptrdiff_t source_pitch, int depth, void* target,
          std::size_t target_pitch_bytes = sizeof(typename Codec::Code) * Codec::kGroup * kPanel) {
  using Word = std::conditional_t<Codec::kGroup == 1, typename Codec::Code, std::uint32_t>;
  auto* out = static_cast<std::byte*>(target);
  for (int row = 0; row < depth; row += Codec::kGroup, out += target_pitch_bytes) {
    std::array<Word, kPanel> codes;
#pragma omp simd
    for (int i = 0; i < kPanel; ++i) {
      Word word = Codec::encode(source[row * source_pitch + i]);
      if constexpr (Codec::kGroup > 1) {
#pragma GCC unroll 4
        for (int part = 1; part < Codec::kGroup; ++part) {
          const Word code = Codec::encode(source[(row + part) * source_pitch + i]);
          word |= code << (32 / Codec::kGroup * part);
        }
      }
      codes[i] = word;
    }
    std::memcpy(out, codes.data(), sizeof codes);
  }
}

class Columns {
 public:
  /// `depth` is a multiple of 4, and the rows are zero from their head size up to it.
  Columns(const Rows& rows, int depth) : depth_(depth) {
    transpose(rows[0].data(), kRowPitch, kPanel, depth, data_.data(), kPanel);
  }

  /// The signs of `rotation_sign`, then the Walsh-Hadamard transform, which is not normalised:
  /// it multiplies every product of a query and a key by `depth`, a power of two.
  void rotate() {
    // Two levels of the transform per pass, the first with the signs.
    const auto four_point = [this](int channel, int stride, auto sign) {
      float* x = &data_[channel * kPanel];
      const int step = stride * kPanel;
#pragma omp simd
      for (int i = 0; i < step; ++i) {
        const float a = x[i] * sign(channel);
        const float b = x[i + step] * sign(channel + 1);
        const float c = x[i + 2 * step] * sign(channel + 2);
        const float d = x[i + 3 * step] * sign(channel + 3);
        x[i] = (a + b) + (c + d);
        x[i + step] = (a - b) + (c - d);
        x[i + 2 * step] = (a + b) - (c + d);
        x[i + 3 * step] = (a - b) - (c - d);
      }
    };
    for (int channel = 0; channel < depth_; channel += 4) {
      four_point(channel, 1, [](int at) { return kSigns[at]; });
    }
    int stride = 4;
    for (; 4 * stride <= depth_; stride *= 4) {
      for (int channel = 0; channel < depth_; channel += 4 * stride) {
        four_point(channel, stride, [](int) { return 1.0F; });
      }
    }
    if (stride == depth_) return;
    const int half = stride * kPanel;
#pragma omp simd
    for (int i = 0; i < half; ++i) {
      const float difference = data_[i] - data_[i + half];
      data_[i] += data_[i + half];
      data_[i + half] = difference;
    }
  }

  [[nodiscard]] PerToken dot(const PerChannel& row) const {
    PerToken dots{};
    for_each(*this, [&](int channel, int token, float x) { dots[token] += x * row[channel]; });
    return dots;
  }

  [[nodiscard]] PerToken sums() const {
    PerToken sums{};
    for_each(*this, [&](int, int token, float x) { sums[token] += x; });
    return sums;
  }

  /// Each token's largest magnitude; with `pairs`, also of the sums of channels 2i and 2i + 1.
  /// A token that is not finite gives NaN.
  [[nodiscard]] PerToken magnitudes(bool pairs) const {
    const auto larger = [](Quad a, Quad b) { return a > b ? a : b; };
    PerToken result;
    for (int token = 0; token < kPanel; token += 4) {
      Quad single{};
      Quad pair{};
      // Stays zero over finite numbers, whereas a maximum would pass over NaN.
      Quad fault{};
      for (int at = token; at < depth_ * kPanel; at += 2 * kPanel) {
        const Quad a = load_quad(&data_[at]);
        const Quad b = load_quad(&data_[at + kPanel]);
        const Quad sum = a + b;
        single = larger(single, larger(larger(a, b), -(a < b ? a : b)));
        pair = larger(pair, larger(sum, -sum));
        fault += sum * 0.0F;
      }
      store_quad(&result[token], (pairs ? larger(single, pair) : single) + fault);
    }
    return result;
  }

  /// Scales each token so that its entry of `magnitudes` becomes the largest number of `coding`.
  /// Returns the scales that undo this.
  PerToken fit(const PerToken& magnitudes, QkFormat format) {
    const float limit = detail::largest_code(format);
    PerToken gains;
    PerToken scales;
    for (int token = 0; token < kPanel; ++token) {
      const float magnitude = std::max(magnitudes[token], detail::kLeastMagnitude);
      gains[token] = limit / magnitude;
      scales[token] = magnitude / limit;
    }
    for_each(*this, [&](int, int token, float& x) { x *= gains[token]; });
    return scales;
  }

  /// Rounds to INT8 or E4M3, but keeps floats.
  void round_to(Coding coding) {
    with_codec(coding, [this]<class Codec>(Codec) {
      for_each(*this, [](int, int, float& x) { x = Codec::decode(Codec::encode(x)); });
    });
  }

  template <class Codec, class... Pitch>
  void pack_as(void* target, Pitch... pitch_bytes) const {
    pack<Codec>(data_.data(), kPanel, depth_, target, pitch_bytes...);
  }

 private:
  static constexpr PerChannel kSigns = [] {
    PerChannel signs{};
    for (int c = 0; c < detail::kMaxQuantizedHeadDim; ++c) signs[c] = detail::rotation_sign(c);
    return signs;
  }();

  /// Calls `body(channel, token, value)`.
  template <class Self, class Body>
  static void for_each(Self& self, Body body) {
    for (int channel = 0; channel < self.depth_; ++channel) {
#pragma omp simd
      for (int token = 0; token < kPanel; ++token) {
        body(channel, token, self.data_[channel * kPanel + token]);
      }
    }
  }

  std::array<float, std::size_t{kMaxChannels} * kPanel> data_;
  int depth_;
};

}  // namespace fovea::cpu

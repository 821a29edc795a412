#include "cpu/columns.hpp"

#include <algorithm>

namespace fovea::cpu {

constexpr Fp8Table kFp8Table = [] {
  Fp8Table table{};
  for (int code = 0; code < 256; ++code) {
    table.values[code] = Fp8::decode(static_cast<Fp8::Code>(code));
  }
  return table;
}();

constexpr PerChannel kSigns = [] {
  PerChannel signs{};
  for (int c = 0; c < detail::kMaxQuantizedHeadDim; ++c) signs[c] = detail::rotation_sign(c);
  return signs;
}();

template <class Self, class Body>
void Columns::for_each(Self& self, Body body) {
  for (int channel = 0; channel < self.depth_; ++channel) {
#pragma omp simd
    for (int token = 0; token < kPanel; ++token) {
      body(channel, token, self.data_[channel * kPanel + token]);
    }
  }
}

Columns::Columns(const Rows& rows, int depth) : depth_(depth) {
  transpose(rows[0].data(), kRowPitch, kPanel, depth, data_.data(), kPanel);
}

void Columns::rotate() {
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

PerToken Columns::dot(const PerChannel& row) const {
  PerToken dots{};
  for_each(*this, [&](int channel, int token, float x) { dots[token] += x * row[channel]; });
  return dots;
}

PerToken Columns::sums() const {
  PerToken sums{};
  for_each(*this, [&](int, int token, float x) { sums[token] += x; });
  return sums;
}

PerToken Columns::magnitudes(bool pairs) const {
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

PerToken Columns::fit(const PerToken& magnitudes, QkFormat format) {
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

void Columns::round_to(Coding coding) {
  with_codec(coding, [this]<class Codec>(Codec) {
    for_each(*this, [](int, int, float& x) { x = Codec::decode(Codec::encode(x)); });
  });
}

}  // namespace fovea::cpu

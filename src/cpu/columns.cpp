#include "cpu/columns.hpp"

#include <cmath>

namespace fovea::cpu {

constinit const Fp8Table kFp8Table = [] {
  Fp8Table table{};
  for (int code = 0; code < 256; ++code) {
    table.values[code] = Fp8::decode(static_cast<Fp8::Code>(code));
  }
  return table;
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
  transpose(rows[0].data(), kMaxChannels, kPanel, depth, data_.data(), kPanel);
}

void Columns::rotate() {
  for_each(*this, [](int channel, int, float& x) { x *= detail::rotation_sign(channel); });
  const int size = depth_ * kPanel;
  for (int half = kPanel; half < size; half *= 2) {
    for (int start = 0; start < size; start += 2 * half) {
      float* a = &data_[start];
      float* b = a + half;
#pragma omp simd
      for (int i = 0; i < half; ++i) {
        const float difference = a[i] - b[i];
        a[i] += b[i];
        b[i] = difference;
      }
    }
  }
}

PerToken Columns::dot(const Row& row) const {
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
  PerToken largest{};
  // Stays zero over finite numbers, whereas a maximum would pass over NaN.
  PerToken fault{};
  const float pair_weight = pairs ? 1.0F : 0.0F;
  for (int at = 0; at < depth_ * kPanel; at += 2 * kPanel) {
#pragma omp simd
    for (int token = 0; token < kPanel; ++token) {
      const float a = data_[at + token];
      const float b = data_[at + kPanel + token];
      const float pair = std::abs(a + b) * pair_weight;
      const float single = std::max(std::abs(a), std::abs(b));
      largest[token] = std::max(float{largest[token]}, std::max(single, pair));
      fault[token] += pair * 0.0F;
    }
  }
  for (int token = 0; token < kPanel; ++token) largest[token] += fault[token];
  return largest;
}

PerToken Columns::fit(const PerToken& magnitudes, Coding coding) {
  const float limit = coding == Coding::kInt8 ? detail::kInt8Max : detail::kFp8Max;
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

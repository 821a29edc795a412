// Moves tokens and masks between the caller's strided tensors and arrays of floats.
#pragma once

#include <cstring>

#include "cpu/codecs.hpp"

namespace fovea::cpu {

/// Floats from one of `Rows` to the next: an odd number of cache lines, to use every cache set.
constexpr int kRowPitch = kMaxChannels + 16;
/// The channels of one token.
using Row = std::array<float, kRowPitch>;
/// A number for each channel of an 8-bit head.
using PerChannel = std::array<float, detail::kMaxQuantizedHeadDim>;
/// A panel's worth of tokens.
using Rows = std::array<Row, kPanel>;
/// The biases of one block's keys, in log2 units. -inf drops a key.
using Biases = std::array<float, kBlock>;

inline int present_keys(const Biases& biases) {
  return kBlock - static_cast<int>(std::ranges::count(biases, -kInfinity));
}

/// The vector that every processor has, for loops that compilers do not vectorise by themselves.
using Quad = float __attribute__((vector_size(16)));

inline Quad load_quad(const float* source) {
  Quad quad;
  std::memcpy(&quad, source, sizeof quad);
  return quad;
}
inline void store_quad(float* target, Quad quad) { std::memcpy(target, &quad, sizeof quad); }

inline float dot(const float* a, const float* b, int count) {
  Quad sums{};
  int i = 0;
  for (; i + 4 <= count; i += 4) sums += load_quad(a + i) * load_quad(b + i);
  for (; i < count; ++i) sums[0] += a[i] * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

inline void add_scaled(float* sums, const float* row, float factor, int count) {
#pragma omp simd
  for (int i = 0; i < count; ++i) sums[i] += factor * row[i];
}

/// One token of one head.
struct Place {
  std::int64_t batch, token, head;
};

/// Starts to fetch a token. Those of one head lie too far apart for the processor to foresee.
void prefetch_row(const detail::View& view, Place place, int channels);
/// How many tokens ahead of its loads a pass over a head prefetches.
constexpr int kRowsAhead = 8;

void load_row(const detail::View& view, Place place, int channels, float* row);
/// As `load_row`, but an infinity becomes NaN: as a score of -inf it could pass for a masked key.
void load_input(const detail::View& view, Place place, int channels, float* row);
void store_row(const detail::View& view, Place place, int channels, const float* row);
/// Gives one query the same number in every channel, and an LSE if one is wanted.
void fill_result(const detail::Result& result, Place place, int channels, float out, float lse);

/// Reads a query's mask for `count` keys from `key` on. The rest of the block is dropped.
void load_biases(const detail::MaskView& mask, Place query, std::int64_t key, int count,
                 Biases& biases);

/// target[c][r] = source[r][c]. Both counts are multiples of 4.
void transpose(const float* source, std::ptrdiff_t source_pitch, int rows, int columns,
               float* target, std::ptrdiff_t target_pitch);

}  // namespace fovea::cpu

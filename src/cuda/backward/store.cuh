// A block's gradient, from the sums that four warps hold to the caller's tensor.
#pragma once

#include "cuda/attend/fragment.cuh"
#include "cuda/backward/sweep.hpp"

namespace fovea::cuda::backward {

/// The threads that hold a block's sums, as fragment.cuh describes.
constexpr int kBlockThreads = kBlock / 16 * kWarp;

/// The thread's first row in its block.
FOVEA_INLINE int own_row() { return first_row() % kBlock; }

/// In memory a block's sums are [half of the channels][warp][quad][lane], where a quad is four of a
/// thread's values. This is where a warp's first half starts.
template <int D>
FOVEA_INLINE float4* warp_quads(float* sums, std::int64_t block) {
  const unsigned warp = thread_index() % kBlockThreads / kWarp;
  return reinterpret_cast<float4*>(sums + (block * kBlock + warp * 8) * D);
}

/// Where the quad of values from `i` lies, from there.
template <int D>
FOVEA_INLINE int quad_of(int i) {
  return i / (D / 4) * (kBlock * D / 8) + i % (D / 4) / 4 * kWarp + lane();
}

/// Both halves, or the first.
template <int D, int N>
FOVEA_INLINE void write_quads(float4* to, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    to[quad_of<D>(i)] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
  }
}

template <int D>
FOVEA_INLINE void add_quads(float (&values)[D / 2], const float4* from) {
#pragma unroll
  for (int i = 0; i < D / 2; i += 4) {
    const float4 quad = from[quad_of<D>(i)];
    values[i] += quad.x;
    values[i + 1] += quad.y;
    values[i + 2] += quad.z;
    values[i + 3] += quad.w;
  }
}

/// The offsets of the thread's two rows.
FOVEA_INLINE PerRow own_offsets(const Sheet& sheet, int index) {
  const Terms* terms = sheet.terms_of(index) + own_row() / kStrip;
  return {terms[0].offsets[own_row() % kStrip], terms[1].offsets[own_row() % kStrip]};
}

/// Writes the `which`th gradient of the tile's `block`th block.
template <class T, int N>
FOVEA_INLINE void store_gradient(const Sweep& sweep, Side side, const Resident& tile, int block,
                                 int which, const float (&values)[N]) {
  const Gradient& gradient = sweep.gradients[which];
  const Run& run = sweep.entries.at[tile.batch].runs[side];
  const PerRow offsets =
      own_offsets(sweep.resident, sweep.resident.index(tile.head, tile.block + block));
  float factor = which == 0 ? sweep.scale : 1;
  if constexpr (std::is_same_v<T, __half>) {
    const int key_heads = side == kKeys ? sweep.resident.heads : sweep.resident.heads / sweep.group;
    const int key_head = side == kKeys ? tile.head : tile.head / sweep.group;
    factor = ldexpf(factor, -Magnitudes::kWeightExponent);
    if (which == 0) factor /= sweep.magnitudes[tile.batch * key_heads + key_head].gradient_factor();
  }
  const int first_slot = tile.first_token + block * kBlock;
  if (first_slot >= run.tokens) return;
  const int channels = sweep.head_dim - first_column();
  const T* means = static_cast<const T*>(gradient.of_means.data);
  float share = 0;
  if (means != nullptr) {
    const int size = sweep.slots.tile_blocks * kBlock;
    means += gradient.of_means.offset(tile.batch, first_slot / size, tile.head) + first_column();
    share = __fdividef(static_cast<float>(size),
                       static_cast<float>(sweep.slots.tokens_of_tile(first_slot / size)));
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int slot = first_slot + own_row() + 8 * row;
    if (slot >= run.tokens) continue;
    const int token = sweep.slots.tokens != nullptr ? sweep.slots.tokens[slot] : slot;
    if (token < 0) continue;
    const std::int64_t stride = gradient.to.channel_stride;
    T* to = static_cast<T*>(gradient.to.data) + first_column() * stride +
            gradient.to.offset(tile.batch, run.origin + token, tile.head);
    const bool takes_part = offsets[row] > -INFINITY;
    const float otherwise = isnan(offsets[row]) ? NAN : 0;
#pragma unroll
    for (int column = 0; column < N / 2; column += 2) {
      const int channel = column_offset(column);
      if (channel >= channels) break;
      float2 pair{otherwise, otherwise};
      if (takes_part) {
        pair = {factor * values[value_at(row, column)], factor * values[value_at(row, column + 1)]};
      }
      if (means != nullptr) {
        pair.x = fmaf(share, static_cast<float>(means[channel]), pair.x);
        if (channel + 1 < channels)
          pair.y = fmaf(share, static_cast<float>(means[channel + 1]), pair.y);
      }
      if (gradient.paired) {
        *reinterpret_cast<std::uint32_t*>(to + channel) = pack_pair<T>(pair.x, pair.y);
      } else {
        to[channel * stride] = static_cast<T>(pair.x);
        if (channel + 1 < channels) to[(channel + 1) * stride] = static_cast<T>(pair.y);
      }
    }
  }
}

}  // namespace fovea::cuda::backward

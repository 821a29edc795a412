// Where things lie in a prepared buffer. It is the same for all kernels.
#pragma once

#include "cpu/rows.hpp"

namespace fovea::cpu {

/// What one batch entry's length and key mask come to.
struct Sequence {
  /// Negative if the caller's was out of range, or one of its offsets or page numbers.
  std::int32_t length;
  /// Keys with a lower bias enter no mean and no scale.
  float least_kept_bias;
};

/// Per channel, what 8-bit rounding took out of one head's keys and values.
struct HeadStats {
  PerChannel key_mean;
  /// The rest is for E4M3 values: value = code * scale + offset, and lies in [min, max].
  /// The lean is that of `ValueTerms`; version 1 holds something else in its place.
  PerChannel value_lean, value_scale, value_offset, value_min, value_max;
};

/// After the header come a `Sequence` per batch entry, `Biases` per batch entry and block,
/// `HeadStats` per head (8-bit only), and then each head's blocks: panels of keys, key scales
/// (8-bit only) and panels of values. Dropped keys and padding hold zeros.
/// In a sparse call the keys lie in the mode's order, and the proxies follow as further blocks.
struct KvStorage {
  explicit KvStorage(const KvFormat& format, const detail::Sparsity& sparse = {});

  [[nodiscard]] static std::size_t sequence_at(std::int64_t batch) {
    return sizeof(KvFormat) + batch * sizeof(Sequence);
  }
  [[nodiscard]] std::size_t biases_at(std::int64_t batch, std::int64_t block) const {
    return biases + (batch * blocks + block) * sizeof(Biases);
  }
  [[nodiscard]] std::size_t stats_at(std::int64_t batch, std::int64_t head) const {
    return stats + (batch * heads + head) * sizeof(HeadStats);
  }
  [[nodiscard]] std::size_t block_at(std::int64_t batch, std::int64_t head,
                                     std::int64_t block) const {
    return data + ((batch * heads + head) * blocks + block) * block_bytes;
  }

  Coding key_coding, value_coding;
  /// Channels of K and of V, with their padding. Zero for one that is not packed.
  int depth, channels;
  /// `blocks` counts those of the keys and those of the proxies.
  std::int64_t heads, key_blocks, proxies, blocks;
  /// Offsets within a block, and its size.
  std::size_t key_scales, values, block_bytes;
  /// Offsets within the buffer, and its size.
  std::size_t biases, stats, data, bytes;
};

template <class T>
T& object_at(void* buffer, std::size_t offset) {
  return *reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + offset);
}

template <class T>
const T& object_at(const void* buffer, std::size_t offset) {
  return *reinterpret_cast<const T*>(static_cast<const std::byte*>(buffer) + offset);
}

}  // namespace fovea::cpu

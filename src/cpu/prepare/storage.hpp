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

/// The blocks that a batch entry has for each head, and how many the entries before it have.
struct Share {
  std::int64_t first, blocks;

  /// Counts over all entries, which each have so many `heads`.
  [[nodiscard]] std::int64_t index(std::int64_t heads, std::int64_t head,
                                   std::int64_t block) const {
    return first * heads + head * blocks + block;
  }
};

/// Per channel, what 8-bit rounding took out of one head's keys and values.
struct HeadStats {
  PerChannel key_mean;
  /// The rest is for E4M3 values: value = code * scale + offset, and lies in [min, max].
  /// The lean is that of `ValueTerms`; version 1 holds something else in its place.
  PerChannel value_lean, value_scale, value_offset, value_min, value_max;
};

inline Coding coding_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return Coding::kBFloat16;
    case DType::kFloat16:
      return Coding::kFloat16;
    case DType::kFloat32:
      return Coding::kFloat32;
    case DType::kFloat8E4M3:
    case DType::kBool:
    case DType::kInt32:
      break;
  }
  std::abort();  // No format has such a type.
}

inline Coding coding_of(QkFormat qk) {
  switch (qk) {
    case QkFormat::kInt8:
      return Coding::kInt8;
    case QkFormat::kFp8:
      return Coding::kFp8;
  }
  std::abort();
}

inline Coding coding_of(PvFormat pv, DType dtype) {
  switch (pv) {
    case PvFormat::kFp8:
      return Coding::kFp8;
    case PvFormat::kAuto:
    case PvFormat::k16Bit:
      break;
  }
  return coding_of(dtype);
}

inline std::size_t bytes_of_block(Coding coding, int channels) {
  std::size_t element = 0;
  with_codec(coding, [&]<class Codec>(Codec) { element = sizeof(typename Codec::Code); });
  return element * kBlock * channels;
}

template <class T>
T& object_at(void* buffer, std::size_t offset) {
  return *reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + offset);
}

template <class T>
const T& object_at(const void* buffer, std::size_t offset) {
  return *reinterpret_cast<const T*>(static_cast<const std::byte*>(buffer) + offset);
}

/// After the header come a `Sequence` per batch entry, `Biases` per batch entry and block,
/// `HeadStats` per head (8-bit only), and then each head's blocks: panels of keys, key scales
/// (8-bit only) and panels of values. Dropped keys and padding hold zeros.
/// In a sparse call the keys lie in the mode's order, and the proxies follow as further blocks.
/// Requests have only the blocks that their lengths need, and their `Share`s precede the biases.
struct KvStorage {
  explicit KvStorage(const KvFormat& format, const detail::Sparsity& sparse = {},
                     const detail::Sequences& sequences = {})
      : key_coding(coding_of(format.dtype)),
        value_coding(key_coding),
        depth(detail::round_up(static_cast<int>(format.head_dim), 4)),
        channels(detail::round_up(static_cast<int>(format.head_dim), kPanel)),
        heads(format.heads),
        key_blocks(detail::ceil_div<std::int64_t>(sparse.order.slots(format.tokens), kBlock)),
        proxies(sparse.routes_only ? 0 : sparse.proxy_count(format.tokens)),
        blocks(key_blocks + detail::ceil_div<std::int64_t>(proxies, kBlock)),
        room(sequences.ragged() ? key_runs(format, sequences, kBlock) : format.batch * blocks),
        ragged(sequences.ragged()) {
    if (format.quantized) {
      key_coding = coding_of(format.qk);
      value_coding = coding_of(format.pv, format.dtype);
      if (format.rotate) depth = static_cast<int>(std::bit_ceil(static_cast<unsigned>(depth)));
    }
    if (sparse.routes_only) {
      channels = 0;
      if (sparse.walk == detail::Sparsity::Walk::kRouted) depth = 0;
    }
    key_scales = bytes_of_block(key_coding, depth);
    values = key_scales + (format.quantized ? kBlock * sizeof(float) : 0);
    block_bytes = values + bytes_of_block(value_coding, channels);

    detail::Arena arena(sequence_at(format.batch));
    shares = arena.take(ragged ? format.batch * sizeof(Share) : 0);
    biases = arena.take(room * sizeof(Biases));
    stats = arena.take(format.quantized ? format.batch * heads * sizeof(HeadStats) : 0);
    data = arena.take(room * heads * block_bytes);
    bytes = arena.size();
  }

  [[nodiscard]] static std::size_t sequence_at(std::int64_t batch) {
    return sizeof(KvFormat) + batch * sizeof(Sequence);
  }
  [[nodiscard]] std::size_t share_at(std::int64_t batch) const {
    return shares + batch * sizeof(Share);
  }
  [[nodiscard]] Share share(const void* prepared, std::int64_t batch) const {
    return ragged ? object_at<Share>(prepared, share_at(batch)) : Share{batch * blocks, blocks};
  }
  [[nodiscard]] std::size_t biases_at(Share share, std::int64_t block) const {
    return biases + (share.first + block) * sizeof(Biases);
  }
  [[nodiscard]] std::size_t stats_at(std::int64_t batch, std::int64_t head) const {
    return stats + (batch * heads + head) * sizeof(HeadStats);
  }
  [[nodiscard]] std::size_t block_at(Share share, std::int64_t head, std::int64_t block) const {
    return data + share.index(heads, head, block) * block_bytes;
  }

  Coding key_coding, value_coding;
  /// Channels of K and of V, with their padding. Zero for one that is not packed.
  int depth, channels;
  /// `blocks` counts those of the keys and those of the proxies.
  std::int64_t heads, key_blocks, proxies, blocks;
  /// The most blocks that all shares have together.
  std::int64_t room;
  bool ragged;
  /// Offsets within a block, and its size.
  std::size_t key_scales, values, block_bytes;
  /// Offsets within the buffer, and its size.
  std::size_t shares, biases, stats, data, bytes;
};

}  // namespace fovea::cpu

// What prepare and route leave in device memory for attend. docs/sm90.md lists the blocks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/engine.hpp"
#include "core/numerics.hpp"
#include "cuda/division.hpp"

namespace fovea::cuda {

using detail::kBlock;
using detail::shape_of;

/// The largest head size of sparse attention.
constexpr int kMaxSparseHeadDim = 128;

/// The most channels that a thread block accumulates. A wider head is exact, and takes two slices.
constexpr int kMaxSlice = 256;

/// The head size that kernels work on; the channels added are zero.
constexpr int padded_head_dim(std::int64_t head_dim) {
  if (head_dim <= 64) return 64;
  if (head_dim <= 128) return 128;
  return head_dim <= kMaxSlice ? kMaxSlice : 2 * kMaxSlice;
}

/// Calls `use.operator()<D>()` with the padded head size, which is at most `kMaxSlice`.
template <class Use>
void with_head_dim(std::int64_t head_dim, Use use) {
  const int padded = padded_head_dim(head_dim);
  if (padded == 64) return use.template operator()<64>();
  if (padded == 128) return use.template operator()<128>();
  return use.template operator()<256>();
}

/// Beside 8-bit keys, V is stored, and attended to, in slices of at most 128 channels.
FOVEA_HOST_DEVICE constexpr int slice_channels(int head_dim) {
  return head_dim < 128 ? head_dim : 128;
}

/// Each block of E4M3 V ends in rows of ones, so that the value product also sums the weights.
/// Every second one holds `kProbe` instead.
constexpr int kWeightRows = 8;

FOVEA_HOST_DEVICE constexpr int value_block_bytes(int head_dim, PvFormat pv) {
  const int channels = slice_channels(head_dim);
  switch (pv) {
    case PvFormat::kFp8:
      return (channels + kWeightRows) * kBlock;
    case PvFormat::k16Bit:
      return 2 * channels * kBlock;
    case PvFormat::kAuto:
      break;
  }
  return 0;
}

/// Offset of a 16-byte unit in the order that wgmma reads without swizzling: 8 rows of one unit,
/// then of the next unit, and after `row_bytes` the next 8 rows.
FOVEA_HOST_DEVICE constexpr int core_matrix_offset(int row, int unit, int row_bytes) {
  return row / 8 * 8 * row_bytes + unit * 128 + row % 8 * 16;
}

/// The row of an 8-bit K block that holds `token`. It gives the 16 score columns of each thread to
/// 16 consecutive tokens, which share a scale.
FOVEA_HOST_DEVICE constexpr int key_row(int token) {
  return token % 16 / 2 * 8 + token / 16 * 2 + token % 2;
}

/// Keys to a scale at which a thread's keys of a block all have the same.
constexpr int kSharedScaleKeys = 16;

/// A key that has a block's `index`th scale. Shared scales take turns, so the first four are all.
FOVEA_HOST_DEVICE constexpr int key_of_scale(int index, int k_block) {
  return k_block == kSharedScaleKeys ? index % 4 * kSharedScaleKeys : index;
}

/// The keys of one batch entry, after its length and its key mask.
struct KeySpan {
  static constexpr int kInvalid = -1;

  /// Every key that is not dropped lies in [begin, end).
  int begin = 0, end = 0;
  /// What causal attention aligns to, or `kInvalid`, which makes the entry's rows NaN.
  int length = 0;
  /// How many keys enter means and scales: those whose bias is at least `least_bias`.
  int counted = 0;
  float least_bias = 0;
};

// What the key mask does to a block: it drops a key; it adds a finite, non-zero bias to one, or
// drops them all.
constexpr unsigned kDrops = 1;
constexpr unsigned kBiased = 2;
/// From this bit up, a block's flags count the dropped keys at its end.
constexpr int kTrailingShift = 9;

enum class KeyRole : std::uint8_t { kDropped, kPadding, kCounted };

/// The caller's token in each slot, or a negative number. Null `tokens` is the caller's own order.
struct SlotOrder {
  int* tokens = nullptr;
  /// 0 unless each head has an order of its own.
  std::int64_t batch_stride = 0, head_stride = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE bool exists() const { return tokens != nullptr; }
  [[nodiscard]] FOVEA_HOST_DEVICE int* of(int batch, int head) const {
    return tokens + batch * batch_stride + head * head_stride;
  }
};

/// Which keys there are, and what the key mask adds to their scores.
struct Keys {
  int tokens = 0, blocks = 0;
  /// [batch]; null when every key counts.
  KeySpan* spans = nullptr;
  /// [batch][blocks * kBlock] in log2 units, -inf for a dropped key; null without a key mask.
  float* bias = nullptr;
  /// [batch][blocks]; null without a key mask.
  std::uint16_t* flags = nullptr;
  /// All else here counts slots.
  SlotOrder order{};

  [[nodiscard]] FOVEA_HOST_DEVICE KeySpan span(int batch) const {
    if (spans != nullptr) return spans[batch];
    return {.end = tokens, .length = tokens, .counted = tokens};
  }
  [[nodiscard]] FOVEA_HOST_DEVICE float* block_bias(int batch, int block) const {
    return bias + (std::int64_t{batch} * blocks + block) * kBlock;
  }
  [[nodiscard]] FOVEA_HOST_DEVICE KeyRole role(const KeySpan& span, int batch, int token) const {
    if (token >= span.end) return KeyRole::kDropped;
    if (bias == nullptr) return KeyRole::kCounted;
    const float value = block_bias(batch, 0)[token];
    if (value == -INFINITY) return KeyRole::kDropped;
    return value < span.least_bias ? KeyRole::kPadding : KeyRole::kCounted;
  }
};

/// A `ChannelSummary` in memory.
struct alignas(16) StoredSummary {
  float key_sum, value_sum, magnitude_sum;
  std::uint32_t value_range;
};

/// A channel of V is `stored * scale + offset`, and lies in [low, high].
struct alignas(16) ValueChannel {
  float scale, offset, low, high;
};

/// 8-bit Q or K. Below, a "head" runs over batch entries too.
struct QuantizedRows {
  /// [head][block][kBlock * head_dim], in core-matrix order.
  std::uint8_t* blocks = nullptr;
  /// [head][block][kBlock], Q's include the softmax scale, in log2 units. K's lie as
  /// `key_of_scale` says, and the sign of the `i`th is no part of it: it is set if one of the 16
  /// keys from `16 * i` has a small value.
  float* scales = nullptr;
};

struct QuantizedKv {
  QuantizedRows k;
  /// [head][slice][block][value_block_bytes]: E4M3, channels by tokens, in core-matrix order; or
  /// fp16, in swizzled panels of 64 channels, with tokens in the order of `key_row`.
  std::uint8_t* v = nullptr;
  // These four are [head][head_dim]. A buffer of version 1 lacks the last two, which are terms of
  // `ValueTerms`. Proxies lack the last, so none has a small value.
  float* key_mean = nullptr;
  ValueChannel* channels = nullptr;
  float* leans = nullptr;
  float* inverse_magnitudes = nullptr;
  /// [head][run][head_dim]
  StoredSummary* summaries = nullptr;
  int runs = 0, run_tokens = 0;
};

/// Where the keys of packed requests are prepared: as one batch entry, in which each request has
/// as many whole steps as its length needs.
struct Shelf {
  static constexpr int kStepKeys = 2 * kBlock;

  /// [requests]: each one's first token. Null unless requests are prepared.
  int* firsts = nullptr;
  int requests = 0;
  /// The blocks of a head, which any batch entry has.
  int blocks = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE bool exists() const { return firsts != nullptr; }
};

/// The parts of a prepared buffer. With a null buffer only `bytes` means anything.
struct PreparedKv {
  /// `pooled_runs` makes room for that many summaries from `pool_kv`, instead of `summarize_kv`'s.
  /// Only a routed call has any, so it also makes the room that a `trimming_map` of K needs.
  PreparedKv(const KvFormat& format, const detail::Sequences& sequences, void* buffer,
             int pooled_runs = 0);

  Keys keys;
  /// Of the blocks, or of the copies.
  detail::Shape shape;
  Shelf shelf;
  QuantizedKv quantized;
  /// Exact attention's aligned copies, unless the format is in place.
  detail::View k, v;
  std::size_t bytes = 0;
};

/// The queries of one batch entry, and its run of the schedule's row tiles.
struct alignas(16) Request {
  int origin, queries, first_tile, tiles;
};

/// Packed requests, once their offsets are checked.
struct Requests {
  static constexpr int kNoOwner = -1;

  /// [batch]
  Request* at = nullptr;
  /// [most_tiles]: the request of each row tile.
  int* owners = nullptr;
  int most_tiles = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE bool exist() const { return at != nullptr; }
};

/// The shape of Q's 8-bit blocks. Packed request b starts at block `origin / kBlock + b`.
constexpr detail::Shape quantized_queries(const detail::Problem& problem) {
  if (!problem.sequences.ragged()) return problem.q;
  const detail::Shape stored = stored_queries(problem);
  return with_tokens(stored, (stored.tokens / kBlock + problem.q.batch) * kBlock);
}

/// A dense mask in blocks of queries by blocks of keys, a bit to each.
struct MaskBlocks {
  struct alignas(8) Word {
    /// The mask keeps some score of the block; it hides or changes some.
    std::uint32_t seen, marked;
  };

  /// Null without a dense mask. An axis that the mask is broadcast along has a stride of 0.
  Word* words = nullptr;
  std::int64_t batch_stride = 0, head_stride = 0, query_stride = 0;
};

/// The sizes of `MaskBlocks`, with the words of a row for a head size.
constexpr detail::Shape mask_words(const detail::Problem& problem) {
  const detail::MaskAxes& axes = problem.mask_axes;
  return {.batch = axes.batch ? problem.q.batch : 1,
          .tokens = axes.queries ? detail::ceil_div<std::int64_t>(problem.q.tokens, kBlock) : 1,
          .heads = axes.heads ? problem.q.heads : 1,
          .head_dim = detail::ceil_div<std::int64_t>(problem.kv.tokens, 32L * kBlock)};
}

/// The parts of attend's scratch buffer.
struct Scratch {
  /// The division counts only for packed requests and split keys.
  Scratch(const detail::Problem& problem, void* buffer, const Division& division = {});

  /// [batch]: the spans of a buffer whose header was checked.
  KeySpan* spans = nullptr;
  QuantizedRows quantized;
  /// Laid out like the scales: what smoothing K took from each row's scores, in log2 units.
  float* shifts = nullptr;
  SlotOrder order{};
  /// Exact attention's aligned copy, unless Q is read in place.
  detail::View q;
  Requests requests;
  MaskBlocks mask;
  /// fp32 results, one split's tokens after another's, if the loop does not write the caller's.
  detail::Result partial;
  std::size_t bytes = 0;
};

/// A number of the host's, times one on the device if there is one.
struct Factor {
  float known;
  const float* on_device;

  [[nodiscard]] FOVEA_HOST_DEVICE float get() const {
    return on_device == nullptr ? known : known * *on_device;
  }
};

/// In log2 units.
inline Factor softmax_scale(const detail::Problem& problem, const detail::AttendArgs& args) {
  return {problem.scale * detail::kLog2E, args.score_factor};
}

/// Whether every run of `bytes` bytes of channels, counted from channel 0, is contiguous, whole
/// and aligned to its size.
bool is_vectorized(const detail::View& view, std::int64_t head_dim, int bytes);

}  // namespace fovea::cuda

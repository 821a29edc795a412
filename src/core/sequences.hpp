// Requests of different lengths: queries packed end to end, and keys packed likewise or in pages.
#pragma once

#include <cstdint>

#include "core/views.hpp"

namespace fovea::detail {

/// The host's knowledge of packed requests. `Problem::q` and `Problem::kv` then have a batch entry
/// for each request, as long as the longest may be.
struct Sequences {
  enum class Kind : std::uint8_t { kNone, kPacked, kPaged };

  Kind kind = Kind::kNone;
  /// Rows of Q and of the result, whose views have a batch stride of 0.
  std::int64_t query_tokens = 0;
  /// The caller's K or V: {1, tokens, heads, head size} or {pages, page size, heads, head size}.
  Shape pool{};
  /// The most keys that all requests have together. A pool of pages is no such bound, since
  /// requests may have pages in common.
  std::int64_t key_tokens = 0;
  /// K and V are E4M3.
  bool fp8_keys = false;

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool ragged() const { return kind != Kind::kNone; }
};

/// int32 [B + 1]: request b has the tokens from `at(b)` up to `at(b + 1)`.
struct OffsetsView {
  const std::int32_t* data = nullptr;
  std::int64_t stride = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE int at(std::int64_t index) const { return data[index * stride]; }
};

/// A key's indices along the first two axes of K's or V's view.
struct KeyPlace {
  int page, slot;
};

/// The tokens to a page, from 1 to 2^30. A GPU has no instruction that divides, so `column`
/// multiplies by a reciprocal.
class PageSize {
 public:
  PageSize() = default;
  explicit PageSize(int tokens) : tokens_(tokens), reciprocal_(kAlmostOne / tokens) {}

  [[nodiscard]] FOVEA_HOST_DEVICE int tokens() const { return tokens_; }

  /// token / `tokens`, for a token that is not negative.
  [[nodiscard]] FOVEA_HOST_DEVICE int column(int token) const {
    // The reciprocal is low by at most 2^-32, so this is low by at most one.
    const std::uint64_t product = std::uint64_t{reciprocal_} * static_cast<std::uint32_t>(token);
    const auto low = static_cast<int>(product >> 32);
    return token - low * tokens_ < tokens_ ? low : low + 1;
  }

 private:
  static constexpr std::uint32_t kAlmostOne = 0xffffffff;

  int tokens_ = 1;
  /// In units of 2^-32.
  std::uint32_t reciprocal_ = kAlmostOne;
};

/// Where each request's keys, or values, lie. With neither offsets nor a table, in its batch entry.
struct KeyMap {
  OffsetsView offsets{};
  /// [B][M] page numbers.
  const std::int32_t* table = nullptr;
  std::int64_t request_stride = 0, column_stride = 0;
  PageSize page_size{};

  [[nodiscard]] FOVEA_HOST_DEVICE int page(int request, int column) const {
    return table[request * request_stride + column * column_stride];
  }

  /// Only for a token below a length that `request_length` returned.
  [[nodiscard]] FOVEA_HOST_DEVICE KeyPlace place(int request, int token) const {
    if (table != nullptr) {
      const int column = page_size.column(token);
      return {page(request, column), token - column * page_size.tokens()};
    }
    return offsets.data == nullptr ? KeyPlace{request, token}
                                   : KeyPlace{0, offsets.at(request) + token};
  }
};

/// How many keys a batch entry has, or a negative number if its offsets or its length are out of
/// range. `most` is `KvFormat::tokens`. The caller checks the page numbers below that length.
FOVEA_HOST_DEVICE inline int request_length(int request, const LengthsView& lengths,
                                            const OffsetsView& offsets, const Shape& pool,
                                            int most) {
  int room = most;
  if (offsets.data != nullptr) {
    const int first = offsets.at(request);
    const int end = offsets.at(request + 1);
    if (first < 0 || end < first || end > pool.tokens) return -1;
    room = end - first;
  }
  const int length = lengths.data != nullptr ? lengths.data[request * lengths.stride] : room;
  return length <= room && length <= most ? length : -1;
}

}  // namespace fovea::detail

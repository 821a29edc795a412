// Which token lies in each slot of a sparse mode's order.
#pragma once

#include "core/sparse/token_order.hpp"

namespace fovea::cpu {

class Slots {
 public:
  static constexpr int kPadding = detail::Ordering::kPadding;

  /// The native order.
  Slots() = default;
  /// `table` has `bytes`, and outlives the object.
  Slots(const detail::Ordering& order, void* table)
      : table_(order.is_native() ? nullptr : static_cast<std::int32_t*>(table)) {}
  /// An order for each head, `head_stride` apart.
  Slots(std::int32_t* table, std::int64_t heads, std::int64_t head_stride)
      : table_(table), heads_(heads), head_stride_(head_stride) {}
  static std::size_t bytes(const detail::Ordering& order, std::int64_t tokens);
  void fill(const detail::Ordering& order, std::int64_t tokens) const;

  /// One head's order. The functions below read the first head's.
  [[nodiscard]] Slots of(std::int64_t batch, std::int64_t head) const {
    return is_native() ? *this : Slots(table_ + (batch * heads_ + head) * head_stride_, 0, 0);
  }
  [[nodiscard]] bool is_native() const { return table_ == nullptr; }
  /// Unless the order is native, `kPadding` for an empty slot, up to the end of the last block.
  [[nodiscard]] std::int64_t token(std::int64_t slot) const {
    return is_native() ? slot : table_[slot];
  }
  /// The tokens among `count` slots of one block. Padding comes last.
  [[nodiscard]] int filled(std::int64_t first, int count) const {
    while (count > 0 && token(first + count - 1) == kPadding) --count;
    return count;
  }

 private:
  std::int32_t* table_ = nullptr;
  std::int64_t heads_ = 0, head_stride_ = 0;
};

}  // namespace fovea::cpu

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
  static std::size_t bytes(const detail::Ordering& order, std::int64_t tokens);
  void fill(const detail::Ordering& order, std::int64_t tokens) const;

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
};

}  // namespace fovea::cpu

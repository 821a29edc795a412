#include "cpu/prepare/slots.hpp"

#include <algorithm>

namespace fovea::cpu {

std::size_t Slots::bytes(const detail::Ordering& order, std::int64_t tokens) {
  if (order.is_native() || order.by_content()) return 0;
  return detail::round_up<std::int64_t>(order.slots(tokens), detail::kBlock) * sizeof *table_;
}

void Slots::fill(const detail::Ordering& order, std::int64_t tokens) const {
  if (order.is_native() || order.by_content()) return;
  const auto slots = static_cast<int>(order.slots(tokens));
  std::fill(table_ + slots, table_ + detail::round_up(slots, detail::kBlock), kPadding);
#pragma omp parallel for
  for (int index = 0; index < slots; ++index) {
    const detail::Ordering::Placement placed = order.placement(index);
    table_[placed.slot] = placed.token;
  }
}

}  // namespace fovea::cpu

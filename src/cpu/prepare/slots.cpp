#include "cpu/prepare/slots.hpp"

#include <algorithm>
#include <numeric>

namespace fovea::cpu {
namespace {

using Kind = detail::Ordering::Kind;

int table_size(const detail::Ordering& order, std::int64_t tokens) {
  if (order.kind == Kind::kNative) return 0;
  return detail::round_up(static_cast<int>(order.slots(tokens)), detail::kBlock);
}

}  // namespace

std::size_t Slots::table_bytes(const detail::Ordering& order, std::int64_t tokens) {
  return table_size(order, tokens) * sizeof(std::int32_t);
}

Slots::Slots(const detail::Ordering& order, std::int64_t tokens, std::int32_t* table) {
  if (order.kind == Kind::kNative) return;
  table_ = table;
  const int size = table_size(order, tokens);
  if (order.kind == Kind::kTiles) {
    for (int slot = 0; slot < size; ++slot) table[slot] = order.tile_token(slot);
    return;
  }
  std::iota(table + order.fixed_begin, table + order.fixed_end, order.fixed_begin);
  std::fill(table + tokens, table + size, kPadding);
  const int points = static_cast<int>(tokens) - (order.fixed_end - order.fixed_begin);
#pragma omp parallel for
  for (int point = 0; point < points; ++point) {
    table[order.position(order.curve_rank(point))] = order.position(point);
  }
}

}  // namespace fovea::cpu

// Which key blocks a tile of queries visits.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>

#include "cpu/kernel.hpp"

namespace fovea::cpu {

/// A walk only saves work: within each block, masks and lengths still decide which keys count.
template <class W>
concept KeyWalk = requires(const W walk, int step) {
  { walk.steps() } -> std::same_as<int>;
  { walk.block(step) } -> std::same_as<int>;
};

/// Every block that holds one of the first `keys` keys: dense and causal attention.
class PrefixWalk {
 public:
  explicit PrefixWalk(std::int64_t keys)
      : steps_(static_cast<int>(
            detail::ceil_div<std::int64_t>(std::max<std::int64_t>(keys, 0), kBlock))) {}

  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] static int block(int step) { return step; }

 private:
  int steps_;
};

}  // namespace fovea::cpu

// The order in which a tile walks the union of its query blocks' routes.
//
// Key blocks are sorted into legs by their owners, the query blocks that visit them, so that a
// query block wants all of a step or none of it. The legs are then interleaved evenly, which keeps
// the query blocks level with each other.
#pragma once

#include <array>

#include "cuda/route/itinerary.hpp"

namespace fovea::cuda {

/// A set of owners has a bit for each of the tile's query blocks.
constexpr unsigned kOwnerSets = 1U << kMostSharers;
using PerLeg = std::array<int, kOwnerSets>;

/// Loops over the legs are unrolled, and never indexed at run time, so that all stays in registers.
class Legs {
 public:
  /// A step, in the tile's walk and in each query block's own.
  struct Place {
    unsigned owners = 0;
    /// The index of its first block in the list of all legs, and how many it has.
    int first = 0, blocks = 0;
    int index = 0;
    std::array<int, kMostSharers> own_index{};
  };

  /// `blocks[owners]` counts the key blocks with exactly those owners, and a step holds 1 or 2. A
  /// shared leg with an odd block hands it to each owner's own leg. So only those legs may end in
  /// half a step, and a query block takes as few steps as it would alone.
  FOVEA_INLINE Legs(const PerLeg& blocks, int step_blocks)
      : blocks_(blocks), odd_(step_blocks - 1) {
#pragma unroll
    for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
      if (!hands_over(owners, blocks[owners])) continue;
      --blocks_[owners];
      for (unsigned owner = 1; owner < kOwnerSets; owner *= 2)
        blocks_[owner] += (owners & owner) != 0 ? 1 : 0;
    }
  }

  [[nodiscard]] FOVEA_INLINE bool hands_over(unsigned owners, int blocks) const {
    return (owners & (owners - 1)) != 0 && (blocks & odd_) != 0;
  }

  /// Where a leg starts and ends in the list.
  [[nodiscard]] FOVEA_INLINE int start(unsigned owners) const {
    return sum([&](unsigned leg) { return leg < owners ? blocks_[leg] : 0; });
  }
  [[nodiscard]] FOVEA_INLINE int end(unsigned owners) const { return start(owners + 1); }

  /// Of the legs that any of these query blocks own.
  [[nodiscard]] FOVEA_INLINE int steps(unsigned owners = kOwnerSets - 1) const {
    return sum([&](unsigned leg) { return (leg & owners) != 0 ? steps_of(leg) : 0; });
  }

  /// Places the `number`th step of the list. Step j of a leg of n falls due at (j + 1/2) / n, and
  /// of equals the lower leg's comes first.
  [[nodiscard]] FOVEA_INLINE Place place(int number) const {
    Place place;
    unsigned step = 0;
    unsigned steps = 1;
#pragma unroll
    for (unsigned leg = 1; leg < kOwnerSets; number -= steps_of(leg++)) {
      if (number < 0 || number >= steps_of(leg)) continue;
      step = number;
      steps = steps_of(leg);
      place = {leg, start(leg) + (number << odd_), min(blocks_[leg] - (number << odd_), odd_ + 1)};
    }
#pragma unroll
    for (unsigned leg = 1; leg < kOwnerSets; ++leg) {
      if (steps_of(leg) == 0) continue;
      const unsigned due = (2 * step + 1) * steps_of(leg) - (leg < place.owners ? 0 : 1);
      const auto before = static_cast<int>(leg == place.owners ? step : (due / steps + 1) / 2);
      place.index += before;
      for (int sharer = 0; sharer < kMostSharers; ++sharer)
        place.own_index[sharer] += (leg >> sharer & 1) != 0 ? before : 0;
    }
    return place;
  }

 private:
  [[nodiscard]] FOVEA_INLINE int steps_of(unsigned leg) const {
    return (blocks_[leg] + odd_) >> odd_;
  }

  static FOVEA_INLINE int sum(auto term) {
    int sum = 0;
#pragma unroll
    for (unsigned leg = 1; leg < kOwnerSets; ++leg) sum += term(leg);
    return sum;
  }

  PerLeg blocks_;
  int odd_;
};

}  // namespace fovea::cuda

// The steps of a tile whose query blocks share their loads, although each has a route of its own.
//
// The tile walks the union of the routes. Its key blocks are sorted into legs by their owners, the
// query blocks that visit them, so that a query block wants all of a step or none of it. The legs
// are then interleaved evenly, which keeps the query blocks level with each other.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/portable.hpp"

namespace fovea::cuda {

constexpr int kMostSharers = 3;
/// A set of owners has a bit for each of the tile's query blocks.
constexpr unsigned kOwnerSets = 1U << kMostSharers;

/// One step of an itinerary.
struct alignas(8) Stop {
  /// A second block that repeats the first only fills up the step. Steps of one block keep their
  /// count of trailing dropped keys there.
  std::uint16_t blocks[2];
  /// For each query block, `flags` with the step's position in its own route; or `kForeign`.
  std::uint8_t own_flags[kMostSharers];
  std::uint8_t flags;
};

/// For each query block, a bit for each of a block of proxies that it must not see.
struct alignas(16) HiddenProxies {
  std::uint64_t from[kMostSharers];
};

struct Itinerary {
  int steps;
  /// For each query block: its own steps, or `Routes::kMalformed`; and those after its last.
  int own_steps[kMostSharers], steps_after[kMostSharers];
};

/// Where the itineraries lie. Tiles are counted as [head][tile].
struct Itineraries {
  /// Handing over odd blocks adds at most five visits, and there may be three fillers.
  static constexpr int kSpareStops = 4;

  /// Query blocks to a tile, and key blocks to a step. 0 if no routes are shared.
  int sharers = 0, step_blocks = 0;
  /// Tiles to a head; the room for each one's stops; and its blocks of proxies, in whole steps.
  int tiles = 0, most_stops = 0, proxy_blocks = 0;
  Itinerary* of_tile = nullptr;
  Stop* stops = nullptr;
  HiddenProxies* hidden = nullptr;
  /// How many tiles have been dealt out, beyond each thread block's first.
  unsigned* dealt = nullptr;

  [[nodiscard]] FOVEA_INLINE Stop* stops_of(std::int64_t tile) const {
    return stops + tile * most_stops;
  }
  [[nodiscard]] FOVEA_INLINE HiddenProxies* hidden_of(std::int64_t tile) const {
    return hidden + tile * proxy_blocks;
  }
};

/// Places the blocks of a tile's legs, for steps of 1 or 2 blocks.
class Legs {
 public:
  /// `blocks[owners]` counts the key blocks with exactly those owners. A shared leg with an odd
  /// block hands it to each owner's own leg, so that no query block has more than one filler.
  FOVEA_INLINE Legs(const int* blocks, int step_blocks) : blocks_(blocks), odd_(step_blocks - 1) {
    for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
      steps_[owners] = (is_shared(owners) ? blocks[owners] : own_blocks(owners) + odd_) >> odd_;
    }
  }

  [[nodiscard]] FOVEA_INLINE int steps() const {
    int steps = 0;
    for (unsigned owners = 1; owners < kOwnerSets; ++owners) steps += steps_[owners];
    return steps;
  }

  /// Calls `put(index, owners)` for each visit to the `rank`th block that has these owners.
  FOVEA_INLINE void place(unsigned owners, int rank, auto put) const {
    if (!is_shared(owners) || rank < steps_of(owners) << odd_) {
      return put(index_of(owners, rank), owners);
    }
    for (unsigned owner = 1; owner < kOwnerSets; owner *= 2) {
      if ((owners & owner) != 0) put(index_of(owner, own_blocks(owner, owners)), owner);
    }
  }

  /// The index of the filler of query block `sharer`, or -1.
  [[nodiscard]] FOVEA_INLINE int filler(int sharer) const {
    const int blocks = own_blocks(1U << sharer);
    return (blocks & odd_) != 0 ? index_of(1U << sharer, blocks) : -1;
  }

 private:
  static FOVEA_INLINE bool is_shared(unsigned owners) { return (owners & (owners - 1)) != 0; }

  /// The blocks in a single owner's leg, with those handed over by the legs below `end`.
  [[nodiscard]] FOVEA_INLINE int own_blocks(unsigned owner, unsigned end = kOwnerSets) const {
    int blocks = blocks_[owner];
    for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
      if (owners < end && is_shared(owners) && (owners & owner) != 0) {
        blocks += blocks_[owners] & odd_;
      }
    }
    return blocks;
  }

  /// `steps_[owners]`, without the run-time index that would move the array out of the registers.
  [[nodiscard]] FOVEA_INLINE unsigned steps_of(unsigned owners) const {
    unsigned steps = 0;
    for (unsigned other = 1; other < kOwnerSets; ++other)
      steps += other == owners ? steps_[other] : 0;
    return steps;
  }

  /// Step j of a leg of n falls due at (j + 1/2) / n, and of equals the lower leg's comes first.
  [[nodiscard]] FOVEA_INLINE int step_of(unsigned owners, unsigned step) const {
    const unsigned steps = steps_of(owners);
    unsigned before = 0;
    for (unsigned other = 1; other < kOwnerSets; ++other) {
      if (other == owners || steps_[other] == 0) continue;
      before += (((2 * step + 1) * steps_[other] - (other < owners ? 0 : 1)) / steps + 1) / 2;
    }
    return static_cast<int>(step + before);
  }

  [[nodiscard]] FOVEA_INLINE int index_of(unsigned owners, int rank) const {
    return (step_of(owners, rank >> odd_) << odd_) + (rank & odd_);
  }

  const int* blocks_;
  int odd_;
  std::array<unsigned, kOwnerSets> steps_{};
};

}  // namespace fovea::cuda

// The steps of a tile whose query blocks share their loads, although each has a route of its own.
// legs.hpp says in which order they come.
#pragma once

#include <cstdint>

#include "cuda/portable.hpp"

namespace fovea::cuda {

constexpr int kMostSharers = 3;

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

}  // namespace fovea::cuda

// The key walk of a tile whose query blocks share their loads: it follows the tile's itinerary.
#pragma once

#include "cuda/attend/key_walk.hpp"
#include "cuda/device.cuh"

namespace fovea::cuda::sm90 {

template <int Blocks, int Sharers>
class SharedWalk {
 public:
  static constexpr int kBlocks = Blocks;

  FOVEA_INLINE SharedWalk(const WalkParams& p, const Tile& tile) : p_(p), number_(number(p, tile)) {
    const KeySpan span = p.keys.span(tile.batch);
    steps_ = itinerary(p, tile).steps;
    end_ = span.end;
    diagonal_ = p.diagonal(span, tile);
  }

  static FOVEA_INLINE const Itinerary& itinerary(const WalkParams& p, const Tile& tile) {
    return p.itineraries.of_tile[number(p, tile)];
  }

  /// Each query block has a validity of its own, in the itinerary.
  static FOVEA_INLINE bool valid() { return true; }
  [[nodiscard]] FOVEA_INLINE int steps() const { return steps_; }

  /// The whole warp asks. It reads 32 stops at a time, so that few steps wait for memory.
  [[nodiscard]] FOVEA_INLINE Step<Blocks> step(int index) {
    if (index % kWarp == 0 && index + lane() < steps_) {
      stops_ = __builtin_bit_cast(uint2, p_.itineraries.stops_of(number_)[index + lane()]);
    }
    latest_ = {__shfl_sync(kAllLanes, stops_.x, index), __shfl_sync(kAllLanes, stops_.y, index)};
    const auto stop = __builtin_bit_cast(Stop, latest_);
    Step<Blocks> step{
        .flags = stop.flags, .blocks = {stop.blocks[0]}, .end = end_, .diagonal = diagonal_};
    if constexpr (Blocks == 1) {
      step.flags |= stop.blocks[1] << kTrailingShift;
    } else {
      step.blocks[1] = stop.blocks[1] == stop.blocks[0] ? p_.keys.blocks : stop.blocks[1];
    }
    return step;
  }

  /// The last four bytes of the latest step's `Stop`.
  [[nodiscard]] FOVEA_INLINE std::uint32_t own_flags() const { return latest_.y; }

  /// Those of a step of proxies.
  [[nodiscard]] FOVEA_INLINE const HiddenProxies* hidden(const Step<Blocks>& step) const {
    return p_.itineraries.hidden_of(number_) + step.blocks[0];
  }

 private:
  static FOVEA_INLINE int number(const WalkParams& p, const Tile& tile) {
    return (tile.batch * p.heads + tile.head) * p.itineraries.tiles +
           tile.first_row / (Sharers * kBlock);
  }

  const WalkParams& p_;
  int number_, steps_, end_, diagonal_;
  uint2 stops_{}, latest_{};
};

}  // namespace fovea::cuda::sm90

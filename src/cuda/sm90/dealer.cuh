// How the loading warps learn their thread block's next tile. Dense tiles follow a fixed schedule.
// Routed ones differ in length, so a thread block takes the next one whenever it is ready. Those
// that run together then also want the keys of one head, which just fit the L2 cache.
#pragma once

#include "cuda/sm90/shared_memory.cuh"

namespace fovea::cuda::sm90 {

/// Claims routed tiles one ahead of the loading warps, as one warp. When those turn to the next
/// tile, the last is a few steps from its finish, and this warp fetches what that will read.
template <NumberFormat Format, class Source = Format::Source>
FOVEA_INLINE void deal_tiles(const typename Source::P& p, SharedMemory<Format>& shared) {
  DealtTile& dealt = shared.dealt[0];
#pragma unroll 1
  for (unsigned parity = 0;; parity ^= 1) {
    if (elected()) {
      dealt.number = gridDim.x + atomicAdd(p.walk.itineraries.dealt, 1);
      dealt.slot.full.arrive();
    }
    dealt.slot.empty.wait(parity);
    const Tile& tile = shared.jobs[0][parity].tile;
    prefetch_rows(p.store, tile);
    if constexpr (requires { p.operands.shifts; }) Source::prefetch_shifts(p, tile);
    if (any_lane(dealt.number >= p.schedule.tiles)) return;
  }
}

/// Which of the schedule's rounds is this thread block's `round`th.
FOVEA_INLINE int scheduled(int round) { return round + static_cast<int>(blockIdx.y); }

/// Finds the tile of a round, if there is one. Each loading thread asks once for each round.
template <NumberFormat Format>
FOVEA_INLINE bool next_tile(const Schedule& schedule, SharedMemory<Format>& shared, int round,
                            Tile& tile) {
  if constexpr (Format::Source::kTiling.routed) {
    unsigned number = blockIdx.x;
    if (round > 0) {
      DealtTile& dealt = shared.dealt[0];
      dealt.slot.full.wait((round & 1) ^ 1);
      number = dealt.number;
      dealt.slot.empty.arrive();
    }
    if (number >= schedule.tiles) return false;
    tile = schedule.routed_tile(number);
  } else {
    if (round > 0 && schedule.waves > 1) return false;
    if (!schedule.has_tile(blockIdx.x, scheduled(round))) return false;
    tile = schedule.tile<Format::Source::kTiling.gathers>(blockIdx.x, scheduled(round));
  }
  return true;
}

}  // namespace fovea::cuda::sm90

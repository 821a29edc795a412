// Deals the tiles to Hopper's persistent thread blocks.
#pragma once

#include "cuda/attend/schedule.hpp"
#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {

inline Schedule persistent_schedule(const detail::Problem& problem, Division division,
                                    const Requests& requests, const Tiling& tiling,
                                    int multiprocessors) {
  // With fewer, a head's partial tile would cost more than a cluster saves.
  constexpr std::int64_t kLeastClusterQueries = 4096;
  // Thread blocks that share a tile's rows must all walk the same keys.
  const bool shares = tiling.clusters && !problem.causal && problem.window == Window{} &&
                      !problem.sequences.ragged() && division.splits == 1;
  const int cluster_size = shares && problem.q.tokens >= kLeastClusterQueries ? 2 : 1;
  division.tile_rows *= cluster_size;
  Schedule schedule = schedule_of(problem, division, requests);
  const int tiles = schedule.tiles;
  schedule.cluster_size = cluster_size;
  schedule.clusters = std::min(tiles, multiprocessors / cluster_size);
  schedule.backwards = problem.causal;
  schedule.paired = problem.causal && !tiling.routed && tiles >= 4 * schedule.clusters;
  if (const int left = tiles % std::max(schedule.clusters, 1); shares && left > 0) {
    schedule.first_shared = tiles - left;
    schedule.last_sharers = std::min(schedule.clusters / left, tiling.groups);
  }
  return schedule;
}

}  // namespace fovea::cuda::sm90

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
  // A multiprocessor that another stream holds could leave a second one without a partner.
  const bool pairs = shares && !problem.shares_gpu && problem.q.tokens >= kLeastClusterQueries;
  const int cluster_size = pairs ? 2 : 1;
  division.tile_rows *= cluster_size;
  Schedule schedule = schedule_of(problem, division, requests);
  const int tiles = schedule.tiles;
  schedule.cluster_size = cluster_size;
  schedule.clusters = std::min(tiles, multiprocessors / cluster_size);
  schedule.backwards = problem.causal;
  schedule.paired = problem.causal && !tiling.routed && tiles >= 4 * schedule.clusters;
  if (const int left = tiles % std::max(schedule.clusters, 1);
      shares && left > 0 && division.rows_before == 0) {
    schedule.first_shared = tiles - left;
    schedule.last_sharers = std::min(schedule.clusters / left, tiling.groups);
  }
  // A thread block that stays holds on to a fixed share. One that leaves after each tile lets the
  // hardware deal them, around other streams' kernels and around what a mask hides. Starting it
  // costs little beside so many keys.
  constexpr std::int64_t kLeastKeysToLeave = 8192;
  constexpr int kMostWaves = 65535;
  const int rounds = ceil_div(tiles, std::max(schedule.clusters, 1));
  if (!tiling.routed && !schedule.paired && !problem.sequences.ragged() &&
      problem.window == Window{} &&
      (problem.shares_gpu || problem.kv.tokens >= kLeastKeysToLeave) && rounds <= kMostWaves) {
    schedule.waves = std::max(rounds, 1);
  }
  return schedule;
}

}  // namespace fovea::cuda::sm90

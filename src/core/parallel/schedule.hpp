// One rank's part in a given scheme, and the bytes that it moves.
#pragma once

#include "core/plan/plan.hpp"
#include "fovea/parallel.hpp"

namespace fovea::parallel {

/// Fills all of a schedule but `reshard`, `blocks` and `bytes`.
Schedule lay_out(const detail::PlanData& whole, const Sharding& sharding, const Scheme& scheme,
                 int shard);

/// Fills `reshard` and `blocks` for a schedule that is `resharded`.
void lay_out_blocks(const detail::Problem& problem, const Sharding& sharding, Schedule& schedule);

struct Traffic {
  /// Of Q, K, V and the output, in their own type.
  std::int64_t sent = 0, received = 0;
  /// The part of `sent` that goes round the ring.
  std::int64_t ring = 0;
  /// Sent besides: gates, LSEs, block means and re-sharded tokens.
  std::int64_t extra = 0;
};

Traffic traffic(const detail::PlanData& whole, const Sharding& sharding, const Schedule& schedule);

}  // namespace fovea::parallel

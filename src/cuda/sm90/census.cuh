// Beside another stream's kernel, the host cannot know how many thread blocks will run at once. So
// the first wave counts itself, and the last round is shared out by that count. Any count gives the
// same result, so long as all read the same one.
#pragma once

#include "cuda/attend/schedule.hpp"

namespace fovea::cuda::sm90 {

/// Returns the seats, which the first caller fixes.
FOVEA_INLINE unsigned close_census(Census& census) {
  if (const unsigned seats = __ldcv(&census.seats); seats != 0) return seats;
  const unsigned counted = max(__ldcv(&census.started), 1U);
  const unsigned earlier = atomicCAS(&census.seats, 0, counted);
  return earlier != 0 ? earlier : counted;
}

/// One thread of each thread block calls this as it starts.
FOVEA_INLINE Share take_seat(const Schedule& schedule, int groups) {
  const unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
  if (blockIdx.y == 0) atomicAdd(&schedule.census->started, 1);
  const unsigned seats = schedule.needs_seats(block) ? close_census(*schedule.census) : gridDim.x;
  return schedule.counted_share(block, seats, groups);
}

/// And this before it ends, since the thread block that takes its place is not to be counted.
FOVEA_INLINE void leave_seat(const Schedule& schedule) {
  if (blockIdx.y == 0) close_census(*schedule.census);
}

}  // namespace fovea::cuda::sm90

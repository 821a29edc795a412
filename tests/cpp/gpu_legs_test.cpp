// How a tile's query blocks share the loads of their routes, run on the host.
#include <gtest/gtest.h>

#include <numeric>
#include <utility>

#include "cuda/route/itinerary.hpp"
#include "gpu_launch.hpp"

namespace fovea::test {
namespace {

using cuda::kMostSharers;
using cuda::kOwnerSets;

using Counts = std::array<int, kOwnerSets>;

/// One place in an itinerary. A filler has no block.
struct Visit {
  unsigned owners = 0;
  bool filler = false;
};

void check_legs(const Counts& counts, int step_blocks) {
  const cuda::Legs legs(counts.data(), step_blocks);
  const int blocks = std::reduce(counts.begin(), counts.end());
  EXPECT_LE(legs.steps(), blocks / step_blocks + cuda::Itineraries::kSpareStops);

  std::vector<Visit> visits(legs.steps() * step_blocks);
  const auto take = [&](int index, Visit visit) {
    EXPECT_EQ(std::exchange(visits.at(index), visit).owners, 0U) << index << " is taken twice";
  };
  for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
    for (int rank = 0; rank < counts[owners]; ++rank) {
      unsigned served = 0;
      legs.place(owners, rank, [&](int index, unsigned by) {
        EXPECT_EQ(served & by, 0U) << "a query block visits a block twice";
        served |= by;
        take(index, {by});
      });
      ASSERT_EQ(served, owners);
    }
  }
  for (int sharer = 0; sharer < kMostSharers; ++sharer) {
    if (legs.filler(sharer) >= 0) take(legs.filler(sharer), {1U << sharer, true});
  }
  for (std::size_t index = 0; index < visits.size(); ++index) {
    const Visit& first = visits[index / step_blocks * step_blocks];
    ASSERT_NE(visits[index].owners, 0U) << index << " is left empty";
    ASSERT_EQ(visits[index].owners, first.owners) << "a step has two sets of owners";
    ASSERT_FALSE(first.filler);
  }
}

TEST(GpuLegs, GiveEachQueryBlockItsBlocksInWholeSteps) {
  for (int seed = 0; seed < 4000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Counts counts{};
    const int most = dice.among({1, 3, 3, 20, 200});
    for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
      counts[owners] = dice.one_in(4) ? 0 : dice.between(0, most);
    }
    for (const int step_blocks : {1, 2}) check_legs(counts, step_blocks);
  }
}

TEST(GpuLegs, TakeTheLongestRoutes) {
  for (const int step_blocks : {1, 2}) {
    check_legs({0, 32768, 0, 0, 0, 0, 0, 32768}, step_blocks);
    check_legs({0, 1, 1, 65531, 0, 1, 1, 1}, step_blocks);
  }
}

}  // namespace
}  // namespace fovea::test

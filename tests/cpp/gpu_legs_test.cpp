// How a tile's query blocks share the loads of their routes, run on the host.
#include <gtest/gtest.h>

#include <numeric>

#include "cuda/route/legs.hpp"
#include "gpu_launch.hpp"

namespace fovea::test {
namespace {

using cuda::kMostSharers;
using cuda::kOwnerSets;
using cuda::Legs;

/// The steps in the order of the walk. Together they take each place of the list once.
std::vector<Legs::Place> walk_of(const Legs& legs) {
  std::vector<Legs::Place> walk(legs.steps());
  int listed = 0;
  for (int number = 0; number < legs.steps(); ++number) {
    const Legs::Place place = legs.place(number);
    EXPECT_EQ(walk.at(place.index).owners, 0U) << place.index << " is taken twice";
    EXPECT_EQ(place.first, listed);
    listed += place.blocks;
    EXPECT_LE(listed, legs.end(place.owners)) << "a step has two sets of owners";
    walk.at(place.index) = place;
  }
  EXPECT_EQ(listed, legs.end(kOwnerSets - 1));
  return walk;
}

void check_legs(const cuda::PerLeg& blocks, int step_blocks) {
  const Legs legs(blocks, step_blocks);
  EXPECT_LE(legs.steps(), std::reduce(blocks.begin(), blocks.end()) / step_blocks +
                              cuda::Itineraries::kSpareStops);
  const std::vector<Legs::Place> walk = walk_of(legs);
  for (int sharer = 0; sharer < kMostSharers; ++sharer) {
    int wanted = 0;
    for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
      wanted += (owners >> sharer & 1) != 0 ? blocks[owners] : 0;
    }
    int steps = 0;
    int visited = 0;
    for (const Legs::Place& place : walk) {
      if ((place.owners >> sharer & 1) == 0) continue;
      ASSERT_EQ(place.own_index[sharer], steps++);
      visited += place.blocks;
    }
    EXPECT_EQ(visited, wanted);
    EXPECT_EQ(steps, detail::ceil_div(wanted, step_blocks)) << "sharing must cost no step";
    EXPECT_EQ(steps, legs.steps(1U << sharer));
  }
}

TEST(GpuLegs, GiveEachQueryBlockItsBlocksOnce) {
  for (int seed = 0; seed < 4000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    cuda::PerLeg blocks{};
    const int most = dice.among({1, 3, 3, 20, 200});
    for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
      blocks[owners] = dice.one_in(4) ? 0 : dice.between(0, most);
    }
    for (const int step_blocks : {1, 2}) check_legs(blocks, step_blocks);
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

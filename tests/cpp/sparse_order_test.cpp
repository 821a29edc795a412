// The closed forms of token_order.hpp, against the definitions written out plainly.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "core/sparse/token_order.hpp"

namespace fovea::test {
namespace {

using detail::Ordering;
using enum Ordering::Kind;
/// Frame, row and column: of a token, or their counts.
using Point = std::array<int, 3>;

Ordering ordering(Ordering::Kind kind, Point grid) {
  if (kind != kTiles) return {.kind = kind, .frames = grid[0], .rows = grid[1], .columns = grid[2]};
  detail::Tiles tiles{.tile = {4, 4, 4}};
  tiles.add({.box = {grid[0], grid[1], grid[2]}});
  return {.kind = kind, .tiles = tiles};
}

/// In raster order.
std::vector<Point> points(Point grid) {
  std::vector<Point> all;
  for (int t = 0; t < grid[0]; ++t) {
    for (int y = 0; y < grid[1]; ++y) {
      for (int x = 0; x < grid[2]; ++x) all.push_back({t, y, x});
    }
  }
  return all;
}

std::vector<Point> grids() {
  std::vector<Point> all{{21, 30, 52}, {3, 45, 80}, {16, 16, 16}, {17, 2, 33},
                         {1, 1, 300},  {1, 257, 1}, {130, 1, 2}};
  for (const auto [t, y, x] : points({9, 9, 9})) all.push_back({t + 1, y + 1, x + 1});
  return all;
}

/// The token in each slot, found by sending each token to its slot.
std::vector<int> tile_slots(Point grid) {
  const Point tiles{(grid[0] + 3) / 4, (grid[1] + 3) / 4, (grid[2] + 3) / 4};
  std::vector<int> slots(std::size_t{64} * tiles[0] * tiles[1] * tiles[2], Ordering::kPadding);
  int token = 0;
  for (const auto [t, y, x] : points(grid)) {
    const int tile = (t / 4 * tiles[1] + y / 4) * tiles[2] + x / 4;
    const int height = std::min(4, grid[1] - y / 4 * 4);
    const int width = std::min(4, grid[2] - x / 4 * 4);
    slots.at(64 * tile + (t % 4 * height + y % 4) * width + x % 4) = token++;
  }
  return slots;
}

std::uint64_t interleave(Point a) {
  std::uint64_t key = 0;
  for (int bit = 0; bit < 21; ++bit) {
    for (int axis = 0; axis < 3; ++axis) {
      key |= static_cast<std::uint64_t>((a[2 - axis] >> bit) & 1) << (3 * bit + axis);
    }
  }
  return key;
}

/// J. Skilling, "Programming the Hilbert curve" (2004).
Point skilling(Point a, Point grid) {
  int bits = 1;
  while ((1 << bits) < std::ranges::max(grid)) ++bits;
  for (int level = bits - 1; level >= 1; --level) {
    const int low = (1 << level) - 1;
    for (int axis = 0; axis < 3; ++axis) {
      if (((a[axis] >> level) & 1) != 0) {
        a[0] ^= low;
      } else {
        const Point before = a;
        a[0] = (before[0] & ~low) | (before[axis] & low);
        a[axis] = (before[axis] & ~low) | (before[0] & low);
      }
    }
  }
  a[1] ^= a[0];
  a[2] ^= a[1];
  int mask = 0;
  for (int level = 1; level < bits; ++level) {
    if (((a[2] >> level) & 1) != 0) mask ^= (1 << level) - 1;
  }
  return {a[0] ^ mask, a[1] ^ mask, a[2] ^ mask};
}

std::uint64_t key_of(Ordering::Kind kind, Point point, Point grid) {
  return interleave(kind == kHilbert ? skilling(point, grid) : point);
}

/// The raster indices, sorted by key.
std::vector<int> curve(Ordering::Kind kind, Point grid) {
  std::vector<std::uint64_t> keys;
  for (const Point point : points(grid)) keys.push_back(key_of(kind, point, grid));
  std::vector<int> tokens(keys.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::sort(tokens, {}, [&](int token) { return keys[token]; });
  return tokens;
}

TEST(TokenOrder, TilesGiveTheWorkedExample) {
  const Ordering order = ordering(kTiles, {5, 6, 7});
  EXPECT_EQ(order.placement(203).token, (1 * 6 + 5) * 7 + 6);
  std::vector<int> sizes(order.slots(0) / 64);
  for (int slot = 0; slot < order.slots(210); ++slot) {
    if (order.placement(slot).token != Ordering::kPadding) ++sizes.at(slot / 64);
  }
  EXPECT_EQ(sizes, (std::vector{64, 48, 32, 24, 16, 12, 8, 6}));
  EXPECT_EQ(ordering(kTiles, {21, 45, 80}).slots(75600), 92160);
  EXPECT_EQ(ordering(kTiles, {3, 45, 80}).slots(10800), 15360);
  EXPECT_EQ(ordering(kTiles, {21, 30, 52}).slots(32760), 39936);
}

TEST(TokenOrder, TilesHoldEachTokenInItsSlot) {
  for (const Point grid : grids()) {
    const Ordering order = ordering(kTiles, grid);
    std::vector<int> slots(order.slots(0));
    for (int slot = 0; slot < std::ssize(slots); ++slot) slots[slot] = order.placement(slot).token;
    ASSERT_EQ(slots, tile_slots(grid)) << testing::PrintToString(grid);
  }
}

TEST(TokenOrder, RanksAreThoseOfASortByKey) {
  for (const Ordering::Kind kind : {kMorton, kHilbert}) {
    for (const Point grid : grids()) {
      const Ordering order = ordering(kind, grid);
      const std::vector<int> tokens = curve(kind, grid);
      EXPECT_EQ(order.slots(std::ssize(tokens)), std::ssize(tokens));
      for (int rank = 0; rank < std::ssize(tokens); ++rank) {
        ASSERT_EQ(order.curve_rank(tokens[rank]), rank)
            << testing::PrintToString(grid) << (kind == kMorton ? " Morton" : " Hilbert");
      }
    }
  }
}

TEST(TokenOrder, MortonStepsAlongColumnsThenRowsThenFrames) {
  const Ordering order = ordering(kMorton, {2, 2, 4});
  std::vector<int> ranks(16);
  for (int token = 0; token < 16; ++token) ranks[token] = order.curve_rank(token);
  EXPECT_EQ(ranks, (std::vector{0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15}));
}

TEST(TokenOrder, HilbertStepsBetweenNeighboursOfACube) {
  const Ordering order = ordering(kHilbert, {16, 16, 16});
  const std::vector<Point> cube = points({16, 16, 16});
  std::vector<Point> path(cube.size());
  for (int token = 0; token < std::ssize(cube); ++token) {
    path.at(order.curve_rank(token)) = cube[token];
  }
  for (std::size_t i = 1; i < path.size(); ++i) {
    int distance = 0;
    for (int axis = 0; axis < 3; ++axis) distance += std::abs(path[i][axis] - path[i - 1][axis]);
    ASSERT_EQ(distance, 1) << "step " << i;
  }
}

TEST(TokenOrder, TheLongestSideFitsAKey) {
  constexpr int kLast = Ordering::kMaxSide - 1;
  const Point grid{Ordering::kMaxSide, 1, 2};
  for (const Ordering::Kind kind : {kMorton, kHilbert}) {
    for (const Point p : {Point{kLast, 0, 1}, Point{kLast / 2, 0, 0}, Point{1234567, 0, 1}}) {
      EXPECT_EQ(ordering(kind, grid).curve_key(p[0], p[1], p[2]), key_of(kind, p, grid));
    }
  }
  EXPECT_EQ(ordering(kMorton, grid).curve_rank(2 * kLast + 1), 2 * kLast + 1);
}

TEST(TokenOrder, FixedTokensAreSteppedOver) {
  const auto positions = [](int begin, int end) {
    const Ordering order{.kind = kMorton, .columns = 3, .fixed_begin = begin, .fixed_end = end};
    return Point{order.position(0), order.position(1), order.position(2)};
  };
  EXPECT_EQ(positions(0, 0), (Point{0, 1, 2}));
  EXPECT_EQ(positions(0, 5), (Point{5, 6, 7}));
  EXPECT_EQ(positions(2, 5), (Point{0, 1, 5}));
  EXPECT_EQ(positions(3, 5), (Point{0, 1, 2}));
}

}  // namespace
}  // namespace fovea::test

// The GPU's key walks, run on the host over the tiles of real schedules. Each step is masked as its
// flags tell the loop to, so a missing flag shows as a key that a row must not see.
#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "cuda/attend/masked_walk.hpp"
#include "cuda/attend/routed_walk.hpp"
#include "gpu_launch.hpp"

namespace fovea::test {
namespace {

using cuda::KeySpan;
using cuda::Step;
using cuda::Tile;
using cuda::Variant;
using detail::ceil_div;
using detail::kBlock;

/// Drawn lengths and a key mask, with what `route_keys` makes of them on the device.
class DrawnKeys {
 public:
  DrawnKeys(Dice& dice, int batch, int tokens) : spans_(batch) {
    keys.tokens = tokens;
    keys.blocks = ceil_div(tokens, kBlock);
    bias_.assign(batch * keys.blocks * kBlock, 0);
    flags_.assign(batch * keys.blocks, 0);
    const bool masked = dice.one_in(3);
    const bool lengths = dice.one_in(3);
    for (int entry = 0; entry < batch; ++entry) {
      const int length = lengths ? dice.between(0, tokens) : tokens;
      spans_[entry] = {.end = length, .length = length};
      if (masked) draw_mask(dice, entry);
    }
    if (masked || lengths) keys.spans = spans_.data();
    if (masked) {
      keys.bias = bias_.data();
      keys.flags = flags_.data();
    }
  }

  [[nodiscard]] int length(int entry) const { return spans_[entry].length; }
  [[nodiscard]] float bias(int entry, int key) const {
    return key < length(entry) ? bias_[entry * keys.blocks * kBlock + key] : -INFINITY;
  }

  cuda::Keys keys;

 private:
  void draw_mask(Dice& dice, int entry) {
    KeySpan& span = spans_[entry];
    span.end = 0;
    for (int block = entry * keys.blocks; block < (entry + 1) * keys.blocks; ++block) {
      const float other = dice.among({0.0F, 0.0F, -INFINITY, -2.0F});
      const int rarity = dice.among({1, 20});
      bool any = false;
      for (int i = block * kBlock; i < (block + 1) * kBlock; ++i) {
        const int key = i - entry * keys.blocks * kBlock;
        if (dice.one_in(rarity)) bias_[i] = other;
        if (key >= span.length) bias_[i] = -INFINITY;
        if (bias_[i] != 0) flags_[block] |= bias_[i] == -INFINITY ? cuda::kDrops : cuda::kBiased;
        if (bias_[i] == -INFINITY) continue;
        if (span.end == 0) span.begin = key;
        span.end = key + 1;
        any = true;
      }
      if (!any) flags_[block] |= cuda::kBiased;
    }
  }

  std::vector<KeySpan> spans_;
  std::vector<float> bias_;
  std::vector<std::uint16_t> flags_;
};

/// A call with one head, and how often each of its rows has met each key.
struct Tally {
  Dice dice;
  GpuLaunch launch;
  DrawnKeys drawn;
  /// [batch][query][key], with room for the blocks past the last, which a step may name.
  int width;
  std::vector<std::uint8_t> met;
  int plain_steps = 0, wrong_biases = 0;

  Tally(int seed, Variant variant, int most_queries, int most_keys)
      : dice(seed),
        launch(dice, variant, most_queries, 1),
        drawn(dice, static_cast<int>(launch.queries.size()), dice.tokens(most_keys)),
        width((drawn.keys.blocks + 2) * kBlock),
        met(launch.problem.q.batch * launch.problem.q.tokens * width) {}

  [[nodiscard]] cuda::WalkParams params(const cuda::Routing& routing = {}) const {
    return cuda::walk_params(launch.problem, launch.schedule.division, drawn.keys, routing);
  }

  std::uint8_t& count(int entry, int query, int key) {
    return met.at((entry * launch.problem.q.tokens + query) * width + key);
  }

  /// By the definitions of the options.
  [[nodiscard]] bool visible(int entry, int query, int key) const {
    const detail::Problem& problem = launch.problem;
    const int ahead = key - (query + drawn.length(entry) - launch.queries[entry]);
    if (problem.causal && ahead > 0) return false;
    if (problem.window.right != Window::kUnlimited && ahead > problem.window.right) return false;
    if (problem.window.left != Window::kUnlimited && -ahead > problem.window.left) return false;
    return drawn.bias(entry, key) != -INFINITY;
  }

  template <int Blocks>
  void add(const Tile& tile, const Step<Blocks>& step) {
    const cuda::Keys& keys = drawn.keys;
    plain_steps += (step.flags & cuda::kMaskFlags) == 0;
    for (int i = 0; i < Blocks * kBlock; ++i) {
      const int block = step.blocks[i / kBlock];
      const int key = block * kBlock + i % kBlock;
      const float bias =
          (step.flags & (cuda::kDrops | cuda::kBiased)) != 0
              ? keys.block_bias(tile.batch, std::min(block, keys.blocks - 1))[i % kBlock]
              : 0;
      for (int row = 0; row < tile.rows && bias != -INFINITY; ++row) {
        const bool late = (step.flags & cuda::kLateStart) != 0 && i < step.hidden + row;
        const bool past = key >= std::min(step.end, step.diagonal + row);
        if ((step.flags & cuda::kCut) != 0 && (late || past)) continue;
        ++count(tile.batch, tile.first_row + row, key);
        wrong_biases += bias != drawn.bias(tile.batch, key);
      }
    }
  }

  /// Whether each visible key that is `wanted` was met once, with its bias, and no other key at
  /// all.
  testing::AssertionResult is_exact(auto wanted) {
    for (int entry = 0; entry < launch.problem.q.batch; ++entry) {
      for (int query = 0; query < launch.queries[entry]; ++query) {
        for (int key = 0; key < width; ++key) {
          const int times = count(entry, query, key);
          if (times == (visible(entry, query, key) && wanted(entry, query, key) ? 1 : 0)) continue;
          return testing::AssertionFailure() << "query " << query << " of entry " << entry
                                             << " meets key " << key << " " << times << " times";
        }
      }
    }
    return testing::AssertionResult(wrong_biases == 0) << "a step leaves a bias out";
  }
};

template <int Blocks>
void walk_ranges(Tally& tally) {
  static_assert(cuda::KeyWalk<cuda::RangeWalk<Blocks>>);
  const cuda::WalkParams params = tally.params();
  for (const auto& rounds : tally.launch.work) {
    for (const auto& [whole, own] : rounds) {
      if (whole.slice != 0) continue;
      const cuda::RangeWalk<Blocks> walk(params, whole);
      EXPECT_TRUE(walk.valid());
      for (int index = 0; index < walk.steps(); ++index) tally.add(own, walk.step(index));
    }
  }
}

/// Returns the steps that needed no mask.
int check_ranges(Tally& tally) {
  (tally.launch.step_blocks == 1 ? walk_ranges<1> : walk_ranges<2>)(tally);
  EXPECT_TRUE(tally.is_exact([](int, int, int) { return true; }));
  return tally.plain_steps;
}

TEST(GpuWalk, RangesMeetEveryVisibleKeyOnce) {
  int plain_steps = 0;
  for (int seed = 0; seed < 450 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Tally tally(seed, std::array{Variant::kPlain, Variant::kGeneral, Variant::kSkip}[seed % 3], 600,
                900);
    plain_steps += check_ranges(tally);
  }
  EXPECT_GT(plain_steps, 1000);
}

TEST(GpuWalk, ClustersMeetEveryVisibleKeyOnce) {
  int clustered = 0;
  for (int seed = 0; seed < 900 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Tally tally(seed, Variant::kPlain, 6000, 300);
    if (tally.launch.schedule.cluster_size == 1) continue;
    check_ranges(tally);
    ++clustered;
  }
  EXPECT_GE(clustered, 10);
}

TEST(GpuWalk, ACausalWindowVisitsOnlyItsBandAndMasksOnlyItsEdges) {
  detail::Problem problem;
  problem.causal = true;
  problem.window.left = 1024;
  const auto params =
      cuda::walk_params(problem, {.tile_rows = 128}, {.tokens = 8192, .blocks = 128}, {});
  const cuda::RangeWalk<2> walk(params, {.first_row = 4096, .rows = 128, .queries = 8192});
  ASSERT_EQ(walk.steps(), 9);
  for (int index = 0; index < 9; ++index) {
    EXPECT_EQ(walk.step(index).blocks[0], (4096 - 1024) / kBlock + 2 * index);
    EXPECT_EQ((walk.step(index).flags & cuda::kMaskFlags) != 0, index == 0 || index == 8);
  }
}

template <int Blocks>
void check_masked_walk(Dice& dice) {
  constexpr int kWords = 3;
  const int keys = dice.between(1, kWords * 32 * kBlock);
  const auto bits = [&] {
    unsigned word = 0;
    for (int bit = 0, odds = dice.among({1, 2, 40}); bit < 32; ++bit)
      word |= unsigned{dice.one_in(odds)} << bit;
    return word;
  };
  std::vector<cuda::MaskBlocks::Word> words(4 * kWords);
  for (auto& word : words) word = {bits(), bits()};
  detail::Problem problem;
  problem.causal = dice.one_in(2);
  if (dice.one_in(2)) problem.window.left = dice.tokens(4000);
  const int splits = dice.between(1, 3);
  const auto params = cuda::walk_params(problem, {.tile_rows = 128, .splits = splits},
                                        {.tokens = keys, .blocks = detail::ceil_div(keys, kBlock)},
                                        {}, {.words = words.data(), .query_stride = kWords});
  const Tile tile{.first_row = kBlock * dice.between(0, 2),
                  .rows = dice.between(1, 128),
                  .split = static_cast<std::int16_t>(dice.between(1, splits) - 1),
                  .queries = 256};
  const cuda::RangeWalk<Blocks> range(params, tile);
  cuda::MaskedWalk<Blocks> walk(params, tile);
  int taken = 0;
  for (int index = 0; index < range.steps(); ++index) {
    const Step<Blocks> whole = range.step(index);
    unsigned seen = 0, marked = 0;
    for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      for (const int block : whole.blocks) {
        const auto& word = words[row / kBlock * kWords + block / 32];
        seen |= word.seen >> block % 32 & 1;
        marked |= word.marked >> block % 32 & 1;
      }
    }
    if (seen == 0) continue;
    ASSERT_LT(taken, walk.steps());
    const Step<Blocks> step = walk.step(taken++);
    ASSERT_EQ(step.blocks[0], whole.blocks[0]);
    ASSERT_EQ(step.flags, whole.flags | marked * cuda::kMarked);
  }
  EXPECT_EQ(taken, walk.steps());
}

TEST(GpuWalk, AMaskLeavesOutTheStepsThatItHidesAndMarksThoseThatItChanges) {
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    (seed % 2 == 0 ? check_masked_walk<1> : check_masked_walk<2>)(dice);
  }
}

/// Drawn routes, as a router leaves them, and perhaps proxies, each with a bias of its own.
class DrawnRoutes {
 public:
  explicit DrawnRoutes(Tally& tally) {
    const detail::Shape& q = tally.launch.problem.q;
    const int batch = static_cast<int>(q.batch);
    const int span = routing.proxies.span = tally.dice.between(1, 2);
    cuda::Routes& routes = routing.routes;
    routes.query_blocks = ceil_div(static_cast<int>(q.tokens), kBlock);
    routes.key_blocks = tally.drawn.keys.blocks;
    counts_.resize(batch * routes.query_blocks);
    bits_.resize(counts_.size() * routes.words());
    routes.bits = bits_.data();
    routes.counts = counts_.data();
    const int rarity = tally.dice.among({1, 2, 8, 40});
    for (int row = 0; row < std::ssize(counts_); ++row) {
      const int entry = row / routes.query_blocks;
      const int last_query =
          std::min((row % routes.query_blocks + 1) * kBlock, tally.launch.queries[entry]) - 1;
      bool chosen = false;
      for (int block = 0, set = 0; block < routes.key_blocks; ++block) {
        if (block % span == 0) chosen = tally.dice.one_in(rarity);
        if (!chosen) continue;
        routes.row_bits(row)[block / 32] |= 1U << block % 32;
        ++set;
        for (int key = block * kBlock; key < (block + 1) * kBlock; ++key) {
          if (tally.visible(entry, last_query, key)) counts_[row] = set;
        }
      }
    }
    if (tally.dice.one_in(2)) return;
    cuda::Keys& proxies = routing.proxies.keys;
    proxies.tokens = ceil_div(routes.key_blocks, span);
    proxies.blocks = ceil_div(proxies.tokens, kBlock);
    biases_.resize(batch * proxies.blocks * kBlock);
    std::iota(biases_.begin(), biases_.end(), 0.0F);
    routing.proxies.biases = proxies.bias = biases_.data();
  }

  [[nodiscard]] bool has(int entry, int query, int block) const {
    const cuda::Routes& routes = routing.routes;
    const int row = entry * routes.query_blocks + query / kBlock;
    return (bits_.at(row * routes.words() + block / 32) >> block % 32 & 1) != 0;
  }

  cuda::Routing routing;

 private:
  std::vector<std::uint32_t> bits_;
  std::vector<int> counts_;
  std::vector<float> biases_;
};

/// Each has a route of its own.
std::vector<Tile> query_blocks(const std::vector<Work>& rounds) {
  std::vector<Tile> blocks;
  for (const auto& [whole, own] : rounds) {
    for (int row = 0; row < own.rows; row += kBlock) {
      Tile& block = blocks.emplace_back(own);
      block.first_row += row;
      block.rows = std::min(own.rows - row, kBlock);
    }
  }
  return blocks;
}

template <int Blocks>
void walk_routes(Tally& tally, const DrawnRoutes& drawn) {
  static_assert(cuda::KeyWalk<cuda::RoutedWalk<Blocks>>);
  const cuda::WalkParams params = tally.params(drawn.routing);
  for (const auto& rounds : tally.launch.work) {
    for (const Tile& tile : query_blocks(rounds)) {
      cuda::RoutedWalk<Blocks> walk(params, tile);
      // The proxies that were met, in order, each with its bias.
      std::vector<std::pair<int, float>> met, expected;
      for (int index = 0; index < walk.steps(); ++index) {
        const Step<Blocks> step = walk.step(index);
        if (!cuda::of_proxies<true>(step)) {
          tally.add(tile, step);
          continue;
        }
        ASSERT_NE(step.flags & cuda::kBiased, 0U);
        float biases[Blocks * kBlock] = {};
        for (int lane = 0; lane < cuda::kWarp; ++lane)
          walk.write_proxy_biases(tile, step, biases, lane);
        for (int i = 0; i < Blocks * kBlock; ++i) {
          if (biases[i] != -INFINITY)
            met.emplace_back(step.blocks[i / kBlock] * kBlock + i % kBlock, biases[i]);
        }
      }
      for (int proxy = 0; proxy < params.proxies.tokens; ++proxy) {
        if (drawn.has(tile.batch, tile.first_row, proxy * params.proxy_span)) continue;
        expected.emplace_back(proxy, params.proxies.block_bias(tile.batch, 0)[proxy]);
      }
      ASSERT_EQ(met, expected);
    }
  }
}

TEST(GpuWalk, RoutesMeetEveryRoutedKeyOnceAndEveryOtherBlockByItsProxy) {
  int plain_steps = 0;
  for (int seed = 0; seed < 160 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    // Some have more proxies than one step holds.
    Tally tally(seed, Variant::kRouted, 300, seed % 8 == 0 ? 12000 : 1500);
    const DrawnRoutes drawn(tally);
    (tally.launch.step_blocks == 1 ? walk_routes<1> : walk_routes<2>)(tally, drawn);
    EXPECT_TRUE(tally.is_exact(
        [&](int entry, int query, int key) { return drawn.has(entry, query, key / kBlock); }));
    plain_steps += tally.plain_steps;
  }
  EXPECT_GT(plain_steps, 500);
}

TEST(GpuWalk, ProxiesMayHaveBiasesForEachKeyHead) {
  std::vector<float> biases(2 * 3 * 2 * kBlock);
  const cuda::Routing routing{
      .proxies = {.keys = {.tokens = 70, .blocks = 2}, .biases = biases.data(), .heads = 3}};
  const auto params = cuda::walk_params({}, {.tile_rows = kBlock}, {}, routing);
  const Tile tile{.batch = 1, .head = 3, .kv_head = 1};
  EXPECT_EQ(params.biases(tile, true, 1), &biases.at(((3 + 1) * 2 + 1) * kBlock));
}

TEST(GpuWalk, BadLengthsAndRoutesLeadToNoKey) {
  KeySpan span{.length = KeySpan::kInvalid};
  std::uint32_t bits = 1;
  int count = 1;
  const cuda::Routing routing{
      .routes = {.query_blocks = 1, .key_blocks = 1, .bits = &bits, .counts = &count}};
  const auto params = cuda::walk_params({}, {.tile_rows = kBlock},
                                        {.tokens = kBlock, .blocks = 1, .spans = &span}, routing);
  const Tile tile{.rows = kBlock, .queries = kBlock};
  const auto stops = [](const auto& walk) { return !walk.valid() && walk.steps() == 0; };
  EXPECT_TRUE(stops(cuda::RangeWalk<2>(params, tile)));
  EXPECT_TRUE(stops(cuda::RoutedWalk<2>(params, tile)));
  span = {.end = kBlock, .length = kBlock};
  EXPECT_FALSE(stops(cuda::RoutedWalk<2>(params, tile)));
  count = cuda::Routes::kMalformed;
  EXPECT_TRUE(stops(cuda::RoutedWalk<2>(params, tile)));
}

}  // namespace
}  // namespace fovea::test

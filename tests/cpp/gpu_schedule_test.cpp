// The GPU's tile schedule, and its families' lists of kernels, run on the host.
#include <gtest/gtest.h>

#include <numeric>

#include "gpu_launch.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using cuda::Numbers;
using cuda::Tile;
using cuda::Variant;
using detail::kBlock;

constexpr int kSeeds = 1500;

GpuLaunch launch_of(int seed) {
  Dice dice(seed);
  using enum Variant;
  return {dice, dice.among({kPlain, kPlain, kPlain, kGeneral, kSkip, kRouted}), 9000, 4};
}

TEST(GpuSchedule, GivesEveryRowToExactlyOneThreadBlock) {
  int clustered = 0, paired = 0, shared_last = 0, packed = 0, split = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const GpuLaunch launch = launch_of(seed);
    const detail::Shape& q = launch.problem.q;
    const cuda::Division& division = launch.schedule.division;
    const std::int64_t copies = q.heads * division.slices * division.splits;
    // [batch][head][slice][split]: the runs of rows that were computed.
    std::vector<std::vector<std::pair<int, int>>> runs(q.batch * copies);
    for (const auto& rounds : launch.work) {
      for (const auto& [whole, tile] : rounds) {
        if (tile.rows <= 0) continue;
        ASSERT_LE(tile.rows, launch.rows);
        ASSERT_EQ(tile.first_row % kBlock, 0);
        ASSERT_LT(tile.head, q.heads);
        ASSERT_EQ(tile.kv_head, tile.head * launch.problem.kv.heads / q.heads);
        ASSERT_EQ(tile.queries, launch.queries.at(tile.batch));
        const int before = std::reduce(launch.queries.begin(), launch.queries.begin() + tile.batch);
        ASSERT_EQ(tile.origin, launch.problem.sequences.ragged() ? before : 0);
        const int copy = (tile.head * division.slices + tile.slice) * division.splits + tile.split;
        runs.at(tile.batch * copies + copy).emplace_back(tile.first_row, tile.rows);
      }
    }
    for (std::size_t i = 0; i < runs.size(); ++i) {
      std::ranges::sort(runs[i]);
      int covered = 0;
      for (const auto& [first, rows] : runs[i]) {
        ASSERT_EQ(first, covered);
        covered += rows;
      }
      ASSERT_EQ(covered, launch.queries[i / copies]);
    }
    clustered += launch.schedule.cluster_size == 2;
    paired += launch.schedule.paired;
    shared_last += launch.schedule.last_sharers > 1;
    packed += launch.problem.sequences.ragged();
    split += division.splits > 1;
  }
  for (const int met : {clustered, paired, shared_last, packed, split}) EXPECT_GE(met, 20);
}

// Each waits for the other before every load, so a difference would hang the GPU.
TEST(GpuSchedule, GivesBothThreadBlocksOfAClusterTheSameTiles) {
  const auto same = [](const Work& a, const Work& b) {
    const auto key = [](const Tile& t) {
      return std::tuple(t.batch, t.head, t.first_row, t.rows, t.slice, t.split);
    };
    return key(a.whole) == key(b.whole);
  };
  for (int seed = 0; seed < kSeeds; ++seed) {
    const GpuLaunch launch = launch_of(seed);
    if (launch.schedule.cluster_size == 1) continue;
    for (std::size_t block = 0; block < launch.work.size(); block += 2) {
      ASSERT_TRUE(std::ranges::equal(launch.work[block], launch.work[block + 1], same)) << seed;
    }
  }
}

TEST(GpuSchedule, HasAWaveOfThreadBlocksForEachRoundOfALongCall) {
  int in_waves = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Dice dice(seed);
    detail::Problem problem{.kv = {.tokens = dice.among({100, 20000}), .heads = 1},
                            .q = {dice.between(1, 2), dice.tokens(20000), dice.between(1, 9)},
                            .causal = dice.one_in(4)};
    const cuda::Schedule schedule = cuda::sm90::persistent_schedule(
        problem, {.tile_rows = 3 * kBlock}, {},
        cuda::sm90::tiling_of({Numbers::kBf16, 128, Variant::kPlain}), 132);
    if (schedule.waves == 1) continue;
    ASSERT_GT(problem.kv.tokens, 100);
    ++in_waves;
    for (int block = 0; block < schedule.clusters * schedule.cluster_size; ++block) {
      ASSERT_FALSE(schedule.has_tile(block, schedule.waves)) << seed;
    }
  }
  EXPECT_GE(in_waves, 100);
}

TEST(GpuSchedule, GivesEveryRowToTheTailOrToTheLaunchAheadOfIt) {
  int tails = 0;
  for (int seed = 0; seed < 4 * kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const detail::Problem problem{
        .kv = {.tokens = dice.tokens(20000), .heads = 1},
        .q = {dice.between(1, 2), dice.tokens(9000), dice.between(1, dice.among({4, 40}))},
        .shares_gpu = true};
    const auto tiling = cuda::sm90::tiling_of({Numbers::kBf16, dice.among({128, 256})});
    const int seats = dice.among({16, 78, 114, 132});
    const cuda::Division whole{.tile_rows = tiling.groups * kBlock, .slices = dice.between(1, 2)};
    const auto tail = cuda::choose_tail(problem, whole, seats);
    if (!tail) continue;
    ++tails;
    const cuda::Division ahead = cuda::ahead_of(problem, *tail);
    ASSERT_GE(problem.kv.tokens / tail->splits, 1024);
    ASSERT_LE(ahead.tiles(problem), detail::ceil_div<std::int64_t>(whole.tiles(problem), seats) *
                                        (seats - seats * 3 / 16));
    // [batch][head][query]: the slices and splits that it was computed in.
    std::vector<int> counts(problem.q.batch * problem.q.heads * problem.q.tokens);
    for (const cuda::Division& part : {ahead, *tail}) {
      const auto schedule = cuda::sm90::persistent_schedule(problem, part, {}, tiling, seats);
      for (int block = 0; block < schedule.clusters * schedule.cluster_size; ++block) {
        for (int round = 0; round < schedule.waves && schedule.has_tile(block, round); ++round) {
          Tile tile = schedule.tile(block, round);
          schedule.keep_own_rows(block, round, tile);
          const auto first = (tile.batch * problem.q.heads + tile.head) * problem.q.tokens;
          for (int row = 0; row < tile.rows; ++row) ++counts.at(first + tile.first_row + row);
        }
      }
    }
    for (std::size_t i = 0; i < counts.size(); ++i) {
      const bool in_tail = i % problem.q.tokens < tail->rows(problem);
      ASSERT_EQ(counts[i], whole.slices * (in_tail ? tail->splits : 1)) << i;
    }
  }
  EXPECT_GE(tails, 200);
}

TEST(GpuSchedule, GivesEachRowOfASharedTileToOneWarp) {
  int shared = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Dice dice(seed);
    const int group = dice.between(1, 16);
    const int queries = dice.between(1, dice.among({3, 40, 300}));
    const int warps = dice.among({4, 8});
    const detail::Problem problem{.kv = {.heads = 2}, .q = {1, queries, 2 * group}};
    const auto division = cuda::share_tiles(problem, {.tile_rows = warps * cuda::kWarpRows});
    const cuda::Schedule schedule = cuda::schedule_of(problem, division, {});
    shared += division.tile_heads > 1;
    std::vector<int> counts(2 * group * queries);
    for (int block = 0; block < schedule.tiles; ++block) {
      for (int row = 0; row < warps * cuda::kWarpRows; ++row) {
        const Tile own =
            cuda::as_seen_by(schedule.tile(block, 0), division.tile_heads, row / cuda::kWarpRows);
        ASSERT_EQ(own.kv_head, own.head / group) << seed;
        if (row < own.rows) ++counts.at(own.head * queries + own.first_row + row);
      }
    }
    ASSERT_EQ(std::ranges::count(counts, 1), std::ssize(counts)) << seed;
  }
  EXPECT_GE(shared, 500);
}

TEST(GpuSchedule, SplitsALongPagedRequestButNotALooseBound) {
  const auto splits = [](std::int64_t requests, std::int64_t queries, std::int64_t total) {
    const detail::Problem problem{.kv = {.tokens = 4096, .heads = 1},
                                  .q = {requests, queries, 1},
                                  .sequences = {.kind = detail::Sequences::Kind::kPaged,
                                                .query_tokens = requests * queries,
                                                .key_tokens = total}};
    return cuda::choose_splits(problem, {.tile_rows = 2 * kBlock}, 1000);
  };
  EXPECT_EQ(splits(64, 64, 64 * 4096), 4);
  EXPECT_EQ(splits(64, 1, 4096 + 63), 4);
  EXPECT_EQ(splits(64, 64, 64 * 64), 1);
}

detail::Problem masked_problem(int head_dim) {
  detail::Problem problem;
  problem.kv.dtype = DType::kFloat16;
  problem.q.head_dim = head_dim;
  problem.dense_mask = true;
  return problem;
}

cuda::Family family_with(int (*widest_head)(Numbers, Variant)) {
  return {.name = "sm00", .widest_head = widest_head};
}

TEST(GpuFamily, RefusesByNameAVariantThatItDeclines) {
  const cuda::Family family =
      family_with([](Numbers, Variant variant) { return variant == Variant::kGeneral ? 0 : 256; });
  detail::Problem problem = masked_problem(64);
  EXPECT_TRUE(refused<NotImplementedError>(
      "backend sm00 has no fp16 kernel for attention with a dense mask",
      [&] { family.require(problem); }));
  problem.dense_mask = false;
  EXPECT_NO_THROW(family.require(problem));
}

TEST(GpuFamily, RefusesAHeadWiderThanItDeclares) {
  const cuda::Family family = family_with([](Numbers, Variant) { return 128; });
  EXPECT_NO_THROW(family.require(masked_problem(128)));
  const auto too_wide = [&] { family.require(masked_problem(136)); };
  EXPECT_TRUE(refused<NotImplementedError>("the head size is 136, and on backend sm00", too_wide));
  EXPECT_TRUE(refused<NotImplementedError>("takes at most 128", too_wide));
}

TEST(GpuFamily, NamesAKernelByItsFormatHeadAndVariant) {
  const cuda::Family family = family_with(cuda::sm90::widest_head);
  detail::Problem problem = masked_problem(72);
  EXPECT_EQ(family.describe(problem).name, "sm00_fp16_d128_general");
  problem.dense_mask = false;
  problem.kv.quantized = true;
  for (const auto& [qk, pv, name] :
       {std::tuple(QkFormat::kInt8, PvFormat::kFp8, "sm00_int8_fp8_d128"),
        std::tuple(QkFormat::kInt8, PvFormat::k16Bit, "sm00_int8_fp16_d128"),
        std::tuple(QkFormat::kFp8, PvFormat::kFp8, "sm00_fp8_fp8_d128"),
        std::tuple(QkFormat::kFp8, PvFormat::k16Bit, "sm00_fp8_fp16_d128")}) {
    problem.kv.qk = qk;
    problem.kv.pv = pv;
    EXPECT_EQ(family.describe(problem).name, name);
  }
}

}  // namespace
}  // namespace fovea::test

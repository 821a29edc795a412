// The layouts of sharded attention, for more ranks and shapes than real processes could cover.
#include "fovea/parallel.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <string>
#include <utility>

#include "refusal.hpp"

namespace fovea::parallel {
namespace {

using test::refused;

struct Sizes {
  std::int64_t queries = 0, keys = 0, heads = 0, kv_heads = 0, head_dim = 64;
};

/// A plan reads no data, so every element may lie at one address.
Plan whole(Sizes sizes, const Options& options = {}) {
  static std::uint16_t element = 0;
  const auto tensor = [&](std::int64_t tokens, std::int64_t heads) {
    return Tensor{.data = &element, .rank = 4, .shape = {1, tokens, heads, sizes.head_dim}};
  };
  const Tensor k = tensor(sizes.keys, sizes.kv_heads);
  return plan({.q = tensor(sizes.queries, sizes.heads), .k = k, .v = k}, options);
}

Sharding evenly(Mesh mesh, Sizes sizes, Request request = Request::kAuto) {
  return {.mesh = mesh,
          .q = split(sizes.queries, mesh.shards()),
          .kv = split(sizes.keys, mesh.shards()),
          .request = request};
}

Lengths random_shards(std::int64_t tokens, int shards, std::mt19937& random) {
  Lengths cuts(shards, tokens);
  for (int i = 0; i + 1 < shards; ++i) cuts[i] = static_cast<std::int64_t>(random() % (tokens + 1));
  std::ranges::sort(cuts);
  std::adjacent_difference(cuts.begin(), cuts.end(), cuts.begin());
  return cuts;
}

TEST(ParallelMesh, RanksRunOverCfgTpContextAndUlysses) {
  const Mesh mesh{.ulysses = 2, .rows = 2, .columns = 3, .tp = 2, .cfg = 2};
  const int rank = (((1 * 2 + 0) * 2 + 1) * 3 + 2) * 2 + 1;
  using Ranks = std::vector<int>;
  EXPECT_EQ(group(mesh, Axis::kUlysses, rank), (Ranks{34, 35}));
  EXPECT_EQ(group(mesh, Axis::kRow, rank), (Ranks{31, 33, 35}));
  EXPECT_EQ(group(mesh, Axis::kColumn, rank), (Ranks{29, 35}));
  EXPECT_EQ(group(mesh, Axis::kContext, rank), (Ranks{25, 27, 29, 31, 33, 35}));
  EXPECT_EQ(group(mesh, Axis::kSequence, rank).front(), 24);
  EXPECT_EQ(group(mesh, Axis::kTp, rank), (Ranks{35, 47}));
  EXPECT_EQ(group(mesh, Axis::kCfg, rank), (Ranks{11, 35}));
}

TEST(ParallelMesh, RefusesBadSizes) {
  EXPECT_TRUE(refused("ring is 0", [] { validate({.ring = 0}, 1); }));
  EXPECT_TRUE(refused("but there are 4", [] { validate({.ulysses = 3}, 4); }));
  EXPECT_TRUE(refused("product at most", [] { validate({.ulysses = 65536, .ring = 65536}, 0); }));
  EXPECT_TRUE(refused("one of the two", [] { validate({.ring = 2, .columns = 2}, 4); }));
  EXPECT_TRUE(refused("ulysses is 0", [] { group({.ulysses = 0}, Axis::kUlysses, 0); }));
  EXPECT_TRUE(refused("rank is 2", [] { group({.ulysses = 2}, Axis::kUlysses, 2); }));
}

TEST(ParallelMesh, SplitsIntoWholeUnits) {
  EXPECT_EQ(split(3, 4), (Lengths{1, 1, 1, 0}));
  EXPECT_EQ(split(450, 3, 64), (Lengths{192, 192, 66}));
  EXPECT_EQ(split(65, 4, 64), (Lengths{64, 1, 0, 0}));
}

/// Every query head is dealt once, and finds its own key head by the usual rule.
void check_shares(std::int64_t kv_heads, std::int64_t per_key, int members) {
  const HeadShares shares = deal_heads(kv_heads * per_key, kv_heads, members);
  std::int64_t next = 0;
  for (int member = 0; member < members; ++member) {
    const Range q = shares.q[member];
    const Range kv = shares.kv[member];
    ASSERT_EQ(q.start, next);
    for (; next < q.stop; ++next) {
      ASSERT_EQ(q.size() % kv.size(), 0);
      ASSERT_EQ(kv.start + (next - q.start) / (q.size() / kv.size()), next / per_key);
    }
  }
  ASSERT_EQ(next, kv_heads * per_key);
  std::vector<Range> rebuilt;
  for (const HeadRun& run : head_runs(shares.kv)) {
    ASSERT_GE(run.step, 0);
    for (std::int64_t i = 0; i < run.members; ++i) {
      rebuilt.push_back({run.first + i * run.step, run.first + i * run.step + run.heads});
    }
  }
  ASSERT_EQ(rebuilt, shares.kv);
}

TEST(ParallelHeads, AnyCountsAreDealt) {
  for (int kv_heads = 0; kv_heads <= 13; ++kv_heads) {
    for (int per_key = 1; per_key <= 7; ++per_key) {
      for (int members = 1; members <= 17; ++members) {
        SCOPED_TRACE(testing::Message() << kv_heads << " x " << per_key << " on " << members);
        check_shares(kv_heads, per_key, members);
      }
    }
  }
}

TEST(ParallelHeads, EqualSharesTakeOneCopy) {
  using Runs = std::vector<HeadRun>;
  EXPECT_EQ(head_runs(deal_heads(40, 40, 8).q), (Runs{{8, 0, 5, 5}}));
  EXPECT_EQ(head_runs(deal_heads(12, 12, 8).q), (Runs{{4, 0, 2, 2}, {4, 8, 1, 1}}));
}

constexpr std::array kMeshes{Mesh{.ulysses = 8}, Mesh{.ring = 5}, Mesh{.rows = 3, .columns = 4},
                             Mesh{.ulysses = 8, .ring = 8},
                             Mesh{.ulysses = 4, .rows = 2, .columns = 8}};

TEST(ParallelSchedule, BytesOnEvenShardsEqualTheFormulas) {
  const Sizes sizes{.queries = 9600, .keys = 19200, .heads = 32, .kv_heads = 8};
  const std::int64_t q = sizes.queries * 32 * 64 * 2;
  const std::int64_t k = sizes.keys * 8 * 64 * 2;
  const std::int64_t lse = sizes.queries * 32 * 4;
  for (const Mesh& mesh : kMeshes) {
    const std::int64_t all = 2 * (q + k) / mesh.ulysses * (mesh.ulysses - 1) +
                             2 * k * (mesh.ring - 1) + (2 * q + lse) * (mesh.columns - 1) +
                             2 * k * (mesh.rows - 1);
    const Sharding sharding = evenly(mesh, sizes, Request::kMesh);
    EXPECT_EQ(schedule(whole(sizes), sharding, 3).bytes, all / mesh.shards());
  }
}

TEST(ParallelSchedule, Ltx2TakesUlyssesOneWayAndTheAllGatherTheOther) {
  const Sizes to_audio{.queries = 128, .keys = 15360, .heads = 32, .kv_heads = 32};
  const Sizes to_video{.queries = 15360, .keys = 128, .heads = 32, .kv_heads = 32};
  const auto run = [](Sizes sizes, int ranks) {
    const Schedule own = schedule(whole(sizes), evenly({.ulysses = ranks}, sizes), 1);
    return std::pair(own.scheme.name(), static_cast<double>(own.bytes) / (1 << 20));
  };
  using Choice = std::pair<std::string, double>;
  EXPECT_EQ(run(to_audio, 4), Choice("ulysses", 22.6875));
  EXPECT_EQ(run(to_audio, 8), Choice("ulysses", 13.234375));
  EXPECT_EQ(run(to_video, 4), Choice("all_gather", 0.75));
  EXPECT_EQ(run(to_video, 8), Choice("all_gather", 0.875));
}

TEST(ParallelSchedule, EveryQueryMeetsEveryKeyOnce) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const Sizes sizes{.queries = 300, .keys = 411, .heads = 12, .kv_heads = 4};
  for (const Mesh& mesh : kMeshes) {
    const Sharding sharding{.mesh = mesh,
                            .q = random_shards(300, mesh.shards(), random),
                            .kv = random_shards(400, mesh.shards(), random),
                            .replicated = 11,
                            .request = Request::kMesh};
    // Sums of the heads' numbers, counted from 1.
    std::vector<Lengths> met(sizes.queries, Lengths(sizes.keys));
    for (int shard = 0; shard < mesh.shards(); ++shard) {
      const Schedule own = schedule(whole(sizes), sharding, shard);
      const Range heads = own.heads.q[own.member];
      std::vector<Range> keys{own.replicated};
      for (const int source : own.kv_sources) keys.push_back(own.kv_spans[source]);
      for (std::int64_t row = own.rows.start; row < own.rows.stop; ++row) {
        for (const Range span : keys) {
          for (std::int64_t key = span.start; key < span.stop; ++key) {
            met[row][key] += heads.size() * (heads.start + heads.stop + 1) / 2;
          }
        }
      }
    }
    EXPECT_EQ(met, std::vector<Lengths>(sizes.queries, Lengths(sizes.keys, 78)));
  }
}

TEST(ParallelSchedule, SelfAttentionKeepsToTheMesh) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  const Sizes sizes{.queries = 1001, .keys = 1001, .heads = 8, .kv_heads = 8};
  for (const Mesh& mesh : {Mesh{.ulysses = 2}, Mesh{.ring = 3}, Mesh{.columns = 2}}) {
    for (int trial = 0; trial < 50; ++trial) {
      const Lengths shards = random_shards(1001, mesh.shards(), random);
      EXPECT_FALSE(schedule(whole(sizes), {mesh, shards, shards}, 0).scheme.fallback);
    }
  }
}

TEST(ParallelSchedule, ReshardingBringsEachTokenToItsSlot) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  const Sizes sizes{.queries = 450, .keys = 450, .heads = 2, .kv_heads = 2};
  const Lengths shards = random_shards(450, 5, random);
  for (const Sparse& mode : {Sparse{Vsa{}}, Sparse{Sol{.token_order = TokenOrder::kHilbert}}}) {
    const Plan plan = whole(sizes, {.sparse = mode, .grid = Grid{5, 9, 10}});
    std::vector<Schedule> ranks;
    std::vector<Lengths> arrived(5);
    std::int64_t first_token = 0;
    for (int shard = 0; shard < 5; ++shard) {
      const Reshard& reshard =
          ranks.emplace_back(schedule(plan, {{.ring = 5}, shards, shards}, shard)).reshard;
      auto pick = reshard.picks.begin();
      for (int to = 0; to < 5; ++to) {
        for (int i = 0; i < reshard.sent[to]; ++i) arrived[to].push_back(first_token + *pick++);
      }
      first_token += shards[shard];
    }
    Lengths slots(ranks[0].blocks.tokens.size(), -1);
    for (const Schedule& rank : ranks) {
      ASSERT_EQ(arrived[rank.place].size(), rank.reshard.places.size());
      for (std::size_t i = 0; i < rank.reshard.places.size(); ++i) {
        slots[rank.q_spans[rank.place].start + rank.reshard.places[i]] = arrived[rank.place][i];
      }
    }
    EXPECT_EQ(slots, ranks[0].blocks.tokens);
  }
}

TEST(ParallelSchedule, RefusesWhatDoesNotFit) {
  const Sizes sizes{.queries = 128, .keys = 128, .heads = 2, .kv_heads = 2};
  const Mesh ring{.ring = 2};
  const auto run = [&](const Lengths& q, const Lengths& kv, const Options& options = {}) {
    return [=] { schedule(whole(sizes, options), {ring, q, kv}, 0); };
  };
  EXPECT_TRUE(refused("q_shards has 1 entries", run({128}, {64, 64})));
  EXPECT_TRUE(refused("kv_shards is [64, 60]", run({64, 64}, {64, 60})));
  EXPECT_TRUE(refused("q_shards is [129, -1]", run({129, -1}, {64, 64})));
  EXPECT_TRUE(refused<NotImplementedError>("causal", run({64, 64}, {64, 64}, {.causal = true})));
  EXPECT_TRUE(refused<NotImplementedError>("equal", run({60, 68}, {64, 64}, {.sparse = Sol{}})));
  EXPECT_TRUE(refused("shard is 2", [&] { schedule(whole(sizes), evenly(ring, sizes), 2); }));
  EXPECT_TRUE(refused("masked_summaries", [] { fovea::validate(BlockSparse{128, true}); }));
}

}  // namespace
}  // namespace fovea::parallel

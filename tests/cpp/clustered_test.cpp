// Clustered attention: the shape of its tree, the `order` stage, and what they refuse.
#include <gtest/gtest.h>

#include <bit>
#include <numeric>

#include "arrays.hpp"
#include "core/sparse/routers.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using enum DType;
using detail::ceil_div;
using detail::kBlock;
using detail::Parts;
using detail::Segment;

/// Appends the leaves in order. Returns how many levels of cuts lie above the chunks.
int descend(Segment segment, std::vector<Segment>& leaves) {
  if (segment.is_leaf()) {
    leaves.push_back(segment);
    return 0;
  }
  const bool long_one = segment.units(Segment::kChunk) > 1;
  EXPECT_EQ(segment.cut() % (long_one ? Segment::kChunk : kBlock), 0);
  if (segment.cut() <= segment.begin || segment.cut() >= segment.end) {
    ADD_FAILURE() << "a child of " << segment.begin << " to " << segment.end << " is empty";
    return 0;
  }
  const int first = descend(segment.child(false), leaves);
  return std::max(first, descend(segment.child(true), leaves)) + (long_one ? 1 : 0);
}

TEST(ClusterTree, EndsInBlocksAfterTheLevelsThatAGpuLaunches) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  for (int trial = 0; trial < 2000 && !HasFailure(); ++trial) {
    const int tokens = trial % 2 == 0 ? up_to(40'000) : (1 + up_to(9)) * 3072 - 1 + up_to(2);
    const bool whole = trial % 3 == 0;
    const int present = whole ? tokens : up_to(tokens);
    const Parts parts{whole ? 0 : up_to(present), present, tokens};
    SCOPED_TRACE(testing::Message() << parts.sinks << " " << present << " " << tokens);
    const auto launched =
        static_cast<int>(std::bit_width<unsigned>(std::max(ceil_div(tokens, 3072), 1) - 1));
    for (const Segment root : {parts.clustered(), parts.padding()}) {
      std::vector<Segment> leaves;
      const int levels = descend(root, leaves);
      EXPECT_LE(levels, launched);
      if (root.size() == tokens) {
        EXPECT_EQ(levels, launched);
      }
      int next = root.begin;
      for (const Segment leaf : leaves) {
        ASSERT_EQ(leaf.begin, next);
        next = std::min(next + kBlock, root.end);
        ASSERT_EQ(leaf.end, next);
        ASSERT_TRUE(leaf.size() == 0 || leaf.begin % kBlock == 0);
      }
      EXPECT_EQ(next, root.end);
    }
  }
}

TEST(ClusterTree, SamplesEachStretchOfASegmentOnce) {
  for (const int size : {1, 1000, 1024, 1025, 75'600, 1 << 22}) {
    const int count = std::min(size, detail::clusters::kSamples);
    for (int i = 0; i < count; ++i) {
      const std::int64_t offset = Segment{64, 64 + size}.sample(i, count) - 64;
      ASSERT_GE(offset, std::int64_t{i} * size / count);
      ASSERT_LT(offset * count, (i + std::int64_t{1}) * size);
    }
  }
}

class ClusteredCall : public testing::Test {
 protected:
  [[nodiscard]] std::function<void()> planning(const Clustered& mode, Options options = {}) const {
    options.sparse = mode;
    return [=, this] { plan(inputs, options); };
  }

  Pool memory;
  Tensor kv = memory.normal(kBFloat16, {1, 300, 1, 24});
  Inputs inputs{.q = memory.normal(kBFloat16, {1, 300, 2, 24}), .k = kv, .v = kv};
  Orders orders{memory.tensor(kInt32, {1, 2, 300}), memory.tensor(kInt32, {1, 1, 300})};
};

TEST_F(ClusteredCall, OrdersSinksThenOtherTokensThenPadding) {
  inputs.kv_lengths = memory.lengths({290});
  const Plan planned = plan_route(inputs, {.sparse = Clustered{.sinks = {{{7, 9}, {288, 295}}}}});
  order(planned, inputs, orders, memory.buffer(planned.workspace_bytes()));
  std::vector<double> all(300);
  std::iota(all.begin(), all.end(), 0);
  for (const Tensor& head : {slice(orders.queries, 1, 1, 2), orders.keys}) {
    EXPECT_EQ(values(slice(head, 2, 0, 5)), (std::vector<double>{7, 8, 288, 289, 0}));
    EXPECT_EQ(values(slice(head, 2, 290, 300)), std::vector(all.begin() + 290, all.end()));
    EXPECT_TRUE(std::ranges::is_permutation(values(head), all));
    EXPECT_FALSE(std::ranges::is_sorted(values(slice(head, 2, 64, 290))));
  }
}

TEST_F(ClusteredCall, OrderChecksItsArguments) {
  const Options options{.sparse = Clustered{}};
  const Plan planned = plan_route(inputs, options);
  const Buffer workspace = memory.buffer(planned.workspace_bytes());
  const auto into = [&](const Tensor& queries, const Tensor& keys) {
    return [=, this] { order(planned, inputs, {queries, keys}, workspace); };
  };
  const Tensor spaced = slice(memory.tensor(kInt32, {1, 2, 301}), 2, 0, 300);
  EXPECT_TRUE(refused("orders.keys has shape", into(orders.queries, orders.queries)));
  EXPECT_TRUE(refused("it must be contiguous", into(spaced, orders.keys)));
  EXPECT_TRUE(refused("orders.keys", into(orders.queries, slice(orders.queries, 1, 0, 1))));
  EXPECT_TRUE(refused<TypeError>("orders.keys has dtype",
                                 into(orders.queries, memory.tensor(kFloat32, {1, 1, 300}))));
  EXPECT_TRUE(refused("workspace", [&] { order(planned, inputs, orders, {}); }));
  EXPECT_TRUE(refused("plan_route", [&] { order(plan(inputs, options), inputs, orders, {}); }));
  EXPECT_TRUE(refused("only a sparse plan", [&] { order_shapes(plan(inputs)); }));
}

TEST_F(ClusteredCall, RefusesBadSettings) {
  for (const double density : {0.0, -0.1, 1.01, kNan}) {
    EXPECT_TRUE(refused("density is", planning({.density = density})));
  }
  EXPECT_TRUE(refused("0 <= start <= stop", planning({.sinks = {{{0, 1}, {9, 8}}}})));
  EXPECT_TRUE(refused("k has 300 tokens", planning({.sinks = {{{0, 301}}}})));
}

TEST_F(ClusteredCall, RefusesWhatASummaryCannotStandFor) {
  EXPECT_TRUE(refused("causal is true but Clustered", planning({}, {.causal = true})));
  EXPECT_TRUE(refused<NotImplementedError>("softcap", planning({}, {.softcap = 5})));
  inputs.mask = memory.mask({300, 300});
  EXPECT_TRUE(refused("varies by head or query, but Clustered", planning({})));
  inputs.mask = memory.normal(kBFloat16, {300});
  EXPECT_TRUE(refused<NotImplementedError>("mask is additive but Clustered", planning({})));
}

TEST_F(ClusteredCall, IsRefusedByPoolAndSelect) {
  const Options options{.sparse = Clustered{}};
  EXPECT_TRUE(refused<NotImplementedError>("Clustered", [&] { plan_pool({kv}, options); }));
  EXPECT_TRUE(refused<NotImplementedError>("Clustered", [&] { plan_select({kv, kv}, options); }));
}

TEST_F(ClusteredCall, IsShardedByUlyssesAlone) {
  using namespace parallel;
  const Plan whole = plan(inputs, {.sparse = Clustered{}});
  const auto scheme = [&](Mesh mesh, Request request) {
    const Lengths shards = split(300, mesh.shards());
    return schedule(whole, {.mesh = mesh, .q = shards, .kv = shards, .request = request}, 0).scheme;
  };
  // With one key head, dense attention would rather gather the keys.
  EXPECT_EQ(scheme({.ulysses = 2}, Request::kAuto).name(), "ulysses");
  EXPECT_TRUE(refused<NotImplementedError>("Clustered",
                                           [&] { scheme({.ulysses = 2}, Request::kAllGather); }));
  for (const Mesh mesh :
       {Mesh{.ring = 2}, {.rows = 2}, {.columns = 2}, {.ulysses = 2, .ring = 2}}) {
    EXPECT_TRUE(refused<NotImplementedError>("Clustered", [&] { scheme(mesh, Request::kAuto); }));
  }
}

}  // namespace
}  // namespace fovea::test

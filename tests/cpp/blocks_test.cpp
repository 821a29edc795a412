// `pool` and `select`: against float64 means, against `route`, and what they refuse.
#include <gtest/gtest.h>

#include <functional>

#include "arrays.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using enum DType;

/// Two batch entries of 630 tokens, which are 10 blocks or 18 tiles, with 4 heads over 2. Each run
/// of 35 tokens has an offset of its own, so that the blocks' scores differ.
class Blocks : public testing::Test {
 protected:
  static constexpr Grid kGrid{7, 9, 10};

  Tensor tokens(std::int64_t heads) {
    const Tensor offsets = memory.normal(kFloat32, {2, 18, heads, 20});
    const Tensor x = memory.normal(kBFloat16, {2, 630, heads, 20});
    return fill(x, [&](const Index& i) {
      return load(x, i) + load(offsets, {i[0], i[1] / 35, i[2], i[3]});
    });
  }

  Pooled pooled(const PoolInputs& inputs, DType dtype, const Options& options = {}) {
    const Plan planned = plan_pool(inputs, options);
    const Index shape = pool_shape(planned);
    const std::int64_t blocks = shape[options.layout == Layout::kNHD ? 1 : 2];
    const Pooled result{memory.tensor(dtype, {shape[0], shape[1], shape[2], shape[3]}),
                        memory.tensor(kInt32, {shape[0], blocks})};
    pool(planned, inputs, result, memory.buffer(planned.workspace_bytes()));
    return result;
  }

  Tensor empty_routes(const Plan& planned) {
    const Index shape = route_shape(planned);
    return memory.tensor(kBool, {shape[0], shape[1], shape[2], shape[3]});
  }

  Tensor selected(const SelectInputs& inputs, const Options& options, std::int64_t first = 0) {
    const Plan planned = plan_select(inputs, options, first);
    const Tensor routes = empty_routes(planned);
    select(planned, inputs, routes, memory.buffer(planned.workspace_bytes()));
    return routes;
  }

  Tensor routed(const Inputs& inputs, const Options& options) {
    const Plan planned = plan_route(inputs, options);
    const Tensor routes = empty_routes(planned);
    route(planned, inputs, routes, memory.buffer(planned.workspace_bytes()));
    return routes;
  }

  /// All the query blocks at once, and then three of them by themselves.
  void expect_routes(const Inputs& inputs, const Options& options) {
    const Tensor expected = routed(inputs, options);
    const std::vector<double> flags = values(expected);
    ASSERT_GT(std::ranges::count(flags, 0), 0);
    ASSERT_GT(std::ranges::count(flags, 1), 0);
    const Tensor q_means = pooled({inputs.q}, kFloat32, options).means;
    const Pooled keys = pooled({inputs.k, inputs.mask, inputs.kv_lengths}, kBFloat16, options);
    Options gridless = options;
    gridless.grid.reset();
    EXPECT_EQ(values(selected({q_means, keys.means, keys.counts}, gridless)), flags);
    const Tensor some = slice(q_means, options.layout == Layout::kNHD ? 1 : 2, 6, 9);
    EXPECT_EQ(values(selected({some, keys.means, keys.counts}, gridless, 6)),
              values(slice(expected, 2, 6, 9)));
  }

  Pool memory;
  Tensor q = tokens(4), k = tokens(2), v = tokens(2);
  Tensor mask = memory.mask({2, 1, 1, 630});
  Tensor lengths = memory.lengths({630, 300});
};

TEST_F(Blocks, PoolAveragesTheTokensThatArePresent) {
  const auto present = [&](std::int64_t batch, std::int64_t token) {
    return load(mask, {batch, 0, 0, token}) != 0 && token < (batch == 0 ? 630 : 300);
  };
  fill(k, [&](const Index& i) { return present(i[0], i[1]) ? load(k, i) : kNan; });
  const Pooled result = pooled({k, mask, lengths}, kFloat32);
  ASSERT_EQ(result.means.shape, (Index{2, 10, 2, 20}));
  for_each_index(result.means, [&](const Index& i) {
    double sum = 0;
    double count = 0;
    for (std::int64_t token = 64 * i[1]; token < std::min(64 * i[1] + 64, k.shape[1]); ++token) {
      if (!present(i[0], token)) continue;
      sum += load(k, {i[0], token, i[2], i[3]});
      ++count;
    }
    EXPECT_NEAR(load(result.means, i), sum / std::max(count, 1.0), 1e-5);
    EXPECT_EQ(load(result.counts.value_or(k), {i[0], i[1]}), count);
  });
}

TEST_F(Blocks, PoolCutsTheTilesOfVsa) {
  const Pooled result = pooled({k}, kFloat32, {.sparse = Vsa{}, .grid = kGrid});
  const Tensor sums = fill(memory.tensor(kFloat32, {2, 18, 2, 20}), [](const Index&) { return 0; });
  for_each_index(k, [&](const Index& i) {
    const Index tile{i[0], i[1] / 90 / 4 * 9 + i[1] / 10 % 9 / 4 * 3 + i[1] % 10 / 4, i[2], i[3]};
    store(sums, tile, load(sums, tile) + load(k, i));
  });
  ASSERT_EQ(result.means.shape, sums.shape);
  const Tensor counts = result.counts.value_or(k);
  EXPECT_EQ(load(counts, {1, 17}), 3 * 1 * 2);
  for_each_index(sums, [&](const Index& i) {
    EXPECT_NEAR(load(result.means, i), load(sums, i) / load(counts, {i[0], i[1]}), 1e-5);
  });
}

TEST_F(Blocks, ALengthOutOfRangeSpoilsOnlyItsEntry) {
  const Pooled result = pooled({.x = k, .kv_lengths = memory.lengths({631, 630})}, kBFloat16);
  EXPECT_TRUE(all_nan(slice(result.means, 0, 0, 1)));
  EXPECT_EQ(values(slice(result.counts.value_or(k), 0, 0, 1)), std::vector<double>(10, 0));
  EXPECT_EQ(values(slice(result.means, 0, 1, 2)),
            values(slice(pooled({k}, kBFloat16).means, 0, 1, 2)));
}

TEST_F(Blocks, SelectOfPoolIsRoute) {
  expect_routes({q, k}, {.sparse = Vsa{0.7}, .grid = kGrid});
  expect_routes({swap_layout(q), swap_layout(k)}, {.layout = Layout::kHND, .sparse = Sol{0.5}});
  for (const SolThreshold threshold : {SolThreshold::kDiag, SolThreshold::kExact}) {
    for (const TokenOrder order : {TokenOrder::kNative, TokenOrder::kHilbert}) {
      const Sol sol{0.5, threshold, TokenRange{420, 510}, order};
      expect_routes({.q = q, .k = k, .mask = mask, .kv_lengths = lengths},
                    {.scale = -0.3, .sparse = sol, .grid = Grid{6, 9, 10}});
    }
  }
}

TEST_F(Blocks, TheStagesAndAPatternMakeSol) {
  const Options sol{.sparse = Sol{}};
  const Pooled keys = pooled({.x = k, .kv_lengths = lengths}, kBFloat16);
  Inputs inputs{.q = q, .k = k, .v = v, .kv_lengths = lengths};
  const Outputs expected = memory.run(inputs, sol);
  inputs.pattern = {.blocks = selected({pooled({q}, kFloat32).means, keys.means, keys.counts}, sol),
                    .k_summary = keys.means,
                    .v_summary = pooled({.x = v, .kv_lengths = lengths}, kBFloat16).means};
  EXPECT_EQ(values(memory.run(inputs, {.sparse = BlockSparse{.masked_summaries = true}}).out),
            values(expected.out));
}

TEST_F(Blocks, TakeEmptyTensors) {
  EXPECT_EQ(pooled({slice(k, 1, 0, 0)}, kFloat32).means.shape, (Index{2, 0, 2, 20}));
  EXPECT_EQ(load(pooled({slice(k, 2, 0, 0)}, kFloat32).counts.value_or(k), {1, 9}), 54);
  const Tensor means = pooled({k}, kBFloat16).means;
  EXPECT_EQ(selected({slice(means, 1, 0, 0), means}, {.sparse = Sol{}}, 11).shape,
            (Index{2, 2, 0, 10}));
}

TEST_F(Blocks, PoolRefuses) {
  const auto planning = [](const PoolInputs& inputs, const Options& options = {}) {
    return [=] { plan_pool(inputs, options); };
  };
  EXPECT_TRUE(refused("x has shape [2]", planning({lengths})));
  EXPECT_TRUE(refused<TypeError>("mask has dtype bfloat16", planning({k, k})));
  EXPECT_TRUE(refused("broadcasts to [2, 1, 1, 630]", planning({k, memory.mask({2, 630})})));
  EXPECT_TRUE(refused("sparse is SkipSoftmax; pool", planning({k}, {.sparse = SkipSoftmax{}})));
  EXPECT_TRUE(refused("but x has 630", planning({k}, {.sparse = Vsa{}, .grid = Grid{}})));

  const Plan planned = plan_pool({k});
  const Buffer workspace = memory.buffer(planned.workspace_bytes());
  const auto running = [&](const PoolInputs& inputs, const Pooled& to) {
    return [=] { pool(planned, inputs, to, workspace); };
  };
  const Tensor means = memory.tensor(kBFloat16, {2, 10, 2, 20});
  EXPECT_TRUE(refused("x has shape [2, 630, 4, 20] but the plan", running({q}, {means})));
  EXPECT_TRUE(refused("means has shape [2, 630, 2, 20]", running({k}, {v})));
  EXPECT_TRUE(refused<TypeError>("means has dtype float16",
                                 running({k}, {memory.tensor(kFloat16, {2, 10, 2, 20})})));
  EXPECT_TRUE(refused("[batch, blocks] = [2, 10]", running({k}, {means, lengths})));
  EXPECT_TRUE(refused("means overlaps x", running({k}, {slice(k, 1, 0, 10)})));
  EXPECT_TRUE(refused("pool needs one from plan_pool", [&] { pool_shape(plan({q, k, v})); }));
}

TEST_F(Blocks, SelectRefuses) {
  const Tensor means = pooled({k}, kBFloat16).means;
  const auto planning = [](const SelectInputs& inputs, const Sparse& sparse, int first = 0) {
    return [=] { plan_select(inputs, {.sparse = sparse}, first); };
  };
  EXPECT_TRUE(refused("sparse is missing", [&] { plan_select({means, means}, {}); }));
  EXPECT_TRUE(refused("sparse is BlockSparse; select", planning({means, means}, BlockSparse{})));
  EXPECT_TRUE(refused("first_block is 1 and q has 10", planning({means, means}, Sol{}, 1)));
  EXPECT_TRUE(refused("first_block is -1", planning({means, means}, Sol{}, -1)));
  EXPECT_TRUE(refused("counts has shape [2]", planning({means, means, lengths}, Sol{})));
  EXPECT_TRUE(refused("sink is (0, 641)", planning({means, means}, Sol{.sink = {{0, 641}}})));
  EXPECT_TRUE(refused<TypeError>("q has dtype bfloat16 but k has float32",
                                 planning({means, pooled({k}, kFloat32).means}, Vsa{})));
  const Tensor many = Tensor::contiguous(nullptr, kBFloat16, {2, 65537, 2, 20});
  EXPECT_TRUE(refused("k has 65537 means", planning({means, many}, Vsa{})));
}

}  // namespace
}  // namespace fovea::test

// What planning makes of a sparse call, and what it refuses.
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>

#include "arrays.hpp"
#include "core/plan/plan.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using enum DType;
using enum PatternFormat;

/// Planning needs no memory.
Tensor described(DType dtype, std::initializer_list<std::int64_t> shape) {
  return Tensor::contiguous(nullptr, dtype, shape);
}

Plan plan_vsa(Grid grid, double sparsity) {
  const Tensor x = described(kBFloat16, {1, grid.frames * grid.rows * grid.columns, 1, 64});
  return plan({x, x, x}, {.sparse = Vsa{sparsity}, .grid = grid});
}

TEST(SparsePlan, VsaKeepsTheTilesOfDoubleArithmetic) {
  const auto kept = [](Grid grid, double sparsity) {
    const Plan planned = plan_vsa(grid, sparsity);
    return std::get<detail::TopRouter>(planned.data().problem.sparse.router).regions[0].kept;
  };
  EXPECT_EQ(kept({21, 45, 80}, 0.9), 144);
  EXPECT_EQ(kept({21, 45, 80}, 0.85), 217);
  EXPECT_EQ(kept({21, 45, 80}, 0.95), 73);
  EXPECT_EQ(kept({21, 45, 80}, 0.7), 433);
  EXPECT_EQ(kept({3, 45, 80}, 0.875), 30);
  EXPECT_EQ(kept({21, 30, 52}, 0.8), 125);
  EXPECT_EQ(kept({21, 30, 52}, 0.9), 63);
  EXPECT_EQ(kept({21, 30, 52}, 0), 624);
  EXPECT_EQ(kept({21, 30, 52}, 1), 1);
}

TEST(SparsePlan, HasLimits) {
  EXPECT_EQ(route_shape(plan_vsa({64, 256, 256}, 0.9)), (Index{1, 1, 65536, 65536}));
  EXPECT_TRUE(refused("65537 tiles", [] { plan_vsa({1, 1, 4 * 65536 + 1}, 0.9); }));
  const Tensor keys = described(kBFloat16, {1, (1 << 22) + 1, 1, 64});
  EXPECT_TRUE(refused("k has 4194305 tokens; the limit for sparse attention is 4194304",
                      [&] { plan({keys, keys, keys}, {.sparse = Sol{}}); }));
  const Tensor wide = described(kBFloat16, {1 << 14, 1 << 18, 1, 64});
  EXPECT_TRUE(refused("q, padded to whole tiles, has batch size 16384", [&] {
    plan({wide, wide, wide}, {.sparse = Vsa{}, .grid = Grid{1, 1, 1 << 18}});
  }));
}

TEST(SparsePlan, ValidatesSettings) {
  const auto refuses = [](const char* says, const Sparse& sparse) {
    const Tensor x = described(kBFloat16, {1, 1, 1, 64});
    EXPECT_TRUE(refused(says, [&] { validate(sparse); })) << says;
    EXPECT_TRUE(refused(says, [&] { plan({x, x, x}, {.sparse = sparse}); })) << says;
  };
  refuses("sparsity is -0.1", Vsa{-0.1});
  refuses("sparsity is 1.0000001", Vsa{1.0000001});
  refuses("sparsity is nan", Vsa{kNan});
  refuses("tau is nan", Sol{kNan});
  refuses("tau is -1e+39", Sol{-1e39});
  refuses("thresh_type is 2", Sol{.thresh_type = SolThreshold{2}});
  refuses("token_order is unknown (3)", Sol{.token_order = TokenOrder{3}});
  refuses("sink is (-1, 1)", Sol{.sink = TokenRange{-1, 1}});
  refuses("sink is (1, 0)", Sol{.sink = TokenRange{1, 0}});
  refuses("threshold_scale_factor is inf", SkipSoftmax{kInf});
  refuses("threshold_scale_factor is nan", SkipSoftmax{kNan});
  refuses("block_size is 0", BlockSparse{0});
  refuses("block_size is 96", BlockSparse{96});
  refuses("block_size is 8388608", BlockSparse{1 << 23});
}

struct Call {
  Inputs in;
  Options options;

  BlockPattern& pattern() { return in.pattern ? *in.pattern : in.pattern.emplace(); }
};

/// Two batch entries of 210 tokens, which are 4 blocks or 8 tiles, with 4 heads over 2.
class Sparsely : public testing::Test {
 protected:
  using Change = std::function<void(Call&)>;

  Call with(const Sparse& sparse) {
    Call call{{q, k, v}, {.sparse = sparse, .grid = Grid{5, 6, 7}}};
    if (std::holds_alternative<BlockSparse>(sparse)) call.pattern().blocks = pool.mask({4, 4});
    return call;
  }

  /// Every row visits blocks 0 and 2.
  BlockPattern bsr() {
    return {
        .format = kBsr,
        .blocks = fill(pool.tensor(kInt32, {2, 2, 5}),
                       [](const Index& i) { return 16 * i[0] + 8 * i[1] + 2 * i[2]; }),
        .indices = fill(pool.tensor(kInt32, {32}), [](const Index& i) { return i[0] % 2 * 2; })};
  }

  template <class Exception = ValueError>
  void in_plan(const Sparse& sparse, const char* says, const Change& change) {
    Call call = with(sparse);
    change(call);
    EXPECT_TRUE(refused<Exception>(says, [&] { plan(call.in, call.options); })) << says;
  }

  /// Changes a good call after it was planned.
  void in_run(Call call, const char* says, const Change& change) {
    const Plan planned = plan(call.in, call.options);
    const Buffer workspace = pool.buffer(planned.workspace_bytes());
    attention(planned, call.in, {out}, workspace);
    change(call);
    EXPECT_TRUE(refused(says, [&] { attention(planned, call.in, {out}, workspace); })) << says;
  }

  Tensor routes(const Call& call) {
    const Plan planned = plan_route(call.in, call.options);
    const Index shape = route_shape(planned);
    const Tensor result = pool.tensor(kBool, {shape[0], shape[1], shape[2], shape[3]});
    route(planned, call.in, result, pool.buffer(planned.workspace_bytes()));
    return result;
  }

  Pool pool;
  Tensor q = pool.normal(kBFloat16, {2, 210, 4, 16});
  Tensor k = pool.normal(kBFloat16, {2, 210, 2, 16});
  Tensor v = pool.normal(kBFloat16, {2, 210, 2, 16});
  Tensor out = pool.tensor(kBFloat16, {2, 210, 4, 16});
  Tensor summary = pool.normal(kBFloat16, {2, 4, 2, 16});
  Tensor bias = pool.normal(kFloat32, {2, 1, 1, 210});
};

TEST_F(Sparsely, RefusesWhatAveragesCannotMean) {
  for (const Sparse& sparse : {Sparse{Vsa{}}, Sparse{Sol{}}}) {
    in_plan(sparse, "q has 200 tokens but k has 210", [](Call& c) { c.in.q.shape[1] = 200; });
    in_plan(sparse, "causal is true", [](Call& c) { c.options.causal = true; });
    in_plan(sparse, "mask has shape [210, 210] and varies",
            [&](Call& c) { c.in.mask = pool.mask({210, 210}); });
  }
  in_plan(BlockSparse{}, "causal is true but a block's summary", [&](Call& c) {
    c.pattern().k_summary = c.pattern().v_summary = summary;
    c.options.causal = true;
  });
}

TEST_F(Sparsely, RefusesMasksThatHaveNoKernel) {
  using Missing = NotImplementedError;
  in_plan<Missing>(Vsa{}, "mask is given but Vsa", [&](Call& c) { c.in.mask = pool.mask({210}); });
  in_plan<Missing>(Vsa{}, "kv_lengths is given",
                   [&](Call& c) { c.in.kv_lengths = pool.lengths({1, 2}); });
  in_plan<Missing>(Sol{}, "a boolean mask", [&](Call& c) { c.in.mask = bias; });
  for (const Sparse& sparse : {Sparse{SkipSoftmax{}}, Sparse{BlockSparse{}}}) {
    in_plan<Missing>(sparse, "[batch, 1, 1, keys]",
                     [&](Call& c) { c.in.mask = pool.mask({4, 1, 210}); });
    in_plan<Missing>(sparse, "a boolean mask works", [&](Call& c) {
      c.in.mask = bias;
      c.options.quant = Sage{};
      c.options.causal = std::holds_alternative<SkipSoftmax>(sparse);
    });
  }
}

TEST_F(Sparsely, ChecksTheGridOnlyWhereItIsUsed) {
  const Sol curve{.token_order = TokenOrder::kHilbert};
  for (const Sparse& sparse : {Sparse{Vsa{}}, Sparse{curve}}) {
    const auto with_grid = [&](const char* says, std::optional<Grid> grid) {
      in_plan(sparse, says, [&](Call& c) { c.options.grid = grid; });
    };
    with_grid("grid is missing", std::nullopt);
    with_grid("grid is (5, 6, 8), which holds 240 tokens, but q has 210", Grid{5, 6, 8});
    with_grid("grid is (-5, -6, 7); each side", Grid{-5, -6, 7});
    with_grid("each side", Grid{210, 1LL << 32, 1LL << 32});
    with_grid("holds 9223372036854775808 tokens", Grid{1 << 21, 1 << 21, 1 << 21});
  }
  in_plan(Sol{.sink = TokenRange{0, 10}, .token_order = TokenOrder::kMorton},
          "q has 200 outside the sink", [](Call&) {});
  in_plan(Sol{.sink = TokenRange{200, 211}}, "sink is (200, 211) but k has 210", [](Call&) {});
  EXPECT_NO_THROW(plan({q, k, v}, {.sparse = Sol{}, .grid = Grid{}}));
  EXPECT_NO_THROW(plan({q, k, v}, {.grid = Grid{}}));
}

TEST_F(Sparsely, ChecksGates) {
  in_plan(Sol{}, "gate is given but sparse is not Vsa", [&](Call& c) { c.in.gate = q; });
  in_plan(Vsa{}, "fine_gate is given but sparse is not Vsa", [&](Call& c) {
    c.in.fine_gate = q;
    c.options.sparse.reset();
  });
  in_plan(Vsa{}, "fine_gate has shape [2, 210, 2, 16]", [&](Call& c) { c.in.fine_gate = k; });
  in_plan<TypeError>(Vsa{}, "gate has dtype float32", [&](Call& c) { c.in.gate = bias; });
  in_plan(Vsa{}, "gate is on cuda:0",
          [&](Call& c) { c.in.gate.emplace(q).device = {DeviceType::kCuda, 0}; });
  Call gated = with(Vsa{});
  gated.in.gate = gated.in.fine_gate = q;
  EXPECT_TRUE(refused("gate is given with return_lse", [&] { pool.run(gated.in, gated.options); }));
  in_run(gated, "out overlaps gate", [&](Call& c) { c.in.gate = out; });
  in_run(gated, "out overlaps fine_gate", [&](Call& c) { c.in.fine_gate = out; });
  in_run(gated, "gate is missing but the plan", [](Call& c) { c.in.gate.reset(); });
  in_run(with(Vsa{}), "fine_gate is given but the plan", [&](Call& c) { c.in.fine_gate = q; });
}

TEST_F(Sparsely, ChecksPatterns) {
  const auto as = [&](const char* says, const BlockPattern& pattern) {
    in_plan(BlockSparse{}, says, [&](Call& c) { c.in.pattern = pattern; });
  };
  const Tensor mask = described(kBool, {4, 4});
  const Tensor ints = described(kInt32, {5});
  as("block_mask has shape [4, 5]; with block_size 64", {kMask, described(kBool, {4, 5})});
  as("= [2, 4, 4, 4]", {kMask, described(kBool, {3, 4})});
  as("the head axis 1 or the key heads, 2", {kMask, described(kBool, {3, 4, 4})});
  as("block_mask has shape [4, 1, 4, 4]", {kMask, described(kBool, {4, 1, 4, 4})});
  as("query blocks + 1] = [2, 4, 5]", {kBsr, described(kInt32, {2, 4, 4}), ints});
  as("indptr has shape [1, 2, 4, 5]", {kBsr, described(kInt32, {1, 2, 4, 5}), ints});
  as("indices has shape [1, 5]", {kBsr, ints, described(kInt32, {1, 5})});
  as("indices is missing", {kBsr, ints});
  as("indices is given", {kMask, mask, ints});
  as("/ 32)] = [2, 4, 4, 1]", {kBits, described(kInt32, {2, 4, 4, 4})});
  as("pattern has format 3", {PatternFormat{3}, mask});
  as("k_summary is given without v_summary", {.blocks = mask, .k_summary = summary});
  as("v_summary is given without k_summary", {.blocks = mask, .v_summary = summary});
  as("v_summary has shape [2, 210, 2, 16]; expected [2, 4, 2, 16]", {kMask, mask, {}, summary, v});
  const auto mistyped = [&](const char* says, const BlockPattern& pattern) {
    in_plan<TypeError>(BlockSparse{}, says, [&](Call& c) { c.in.pattern = pattern; });
  };
  mistyped("block_mask has dtype int32", {kMask, ints});
  mistyped("bits has dtype bool", {kBits, mask});
  mistyped("indices has dtype bool", {kBsr, ints, mask});
  mistyped("k_summary has dtype float32", {kMask, mask, {}, bias, summary});
  in_plan(BlockSparse{}, "pattern is missing", [](Call& c) { c.in.pattern.reset(); });
  in_plan(Sol{}, "pattern is given but sparse", [&](Call& c) { c.in.pattern = bsr(); });
}

TEST_F(Sparsely, ChecksAPatternAgainstItsPlanAndTheOutput) {
  Call call = with(BlockSparse{});
  call.in.pattern = bsr();
  call.pattern().k_summary = call.pattern().v_summary = summary;
  const auto in_out = [&](Tensor tensor) {
    tensor.data = out.data;
    return tensor;
  };
  in_run(call, "pattern is missing but the plan", [](Call& c) { c.in.pattern.reset(); });
  in_run(call, "another format", [](Call& c) { c.pattern().format = kBits; });
  in_run(call, "indptr has strides", [](Call& c) { c.pattern().blocks.strides[0] = 0; });
  in_run(call, "indices has shape [1]", [&](Call& c) { c.pattern().indices = pool.lengths({0}); });
  in_run(call, "v_summary is missing", [](Call& c) { c.pattern().v_summary.reset(); });
  in_run(call, "indptr has a null address", [](Call& c) { c.pattern().blocks.data = nullptr; });
  in_run(call, "out overlaps indptr", [&](Call& c) { c.pattern().blocks.data = out.data; });
  in_run(call, "out overlaps indices",
         [&](Call& c) { c.pattern().indices = in_out(described(kInt32, {32})); });
  in_run(call, "out overlaps k_summary", [&](Call& c) { c.pattern().k_summary = in_out(summary); });
  in_run(call, "out overlaps v_summary", [&](Call& c) { c.pattern().v_summary = in_out(summary); });
}

TEST_F(Sparsely, GivesEachQueryHeadItsPattern) {
  Call call = with(BlockSparse{128});
  for (const std::int64_t heads : {1, 2, 4}) {
    const Tensor mask = call.pattern().blocks = pool.mask({heads, 2, 2}, 0.5);
    const Tensor result = routes(call);
    ASSERT_EQ(result.shape, (Index{2, 4, 2, 2}));
    for_each_index(result, [&](const Index& i) {
      EXPECT_EQ(load(result, i), load(mask, {i[1] * heads / 4, i[2], i[3]}));
    });
  }
}

TEST_F(Sparsely, RoutesIgnoreValuesGatesAndSummaries) {
  for (const Sparse& sparse :
       std::vector<Sparse>{Vsa{0.5}, Sol{}, SkipSoftmax{99}, BlockSparse{}}) {
    Call call = with(sparse);
    const std::vector<double> expected = values(routes(call));
    call.in.v = {};
    call.in.gate = Tensor{};
    if (call.in.pattern) call.pattern().k_summary = Tensor{};
    EXPECT_EQ(values(routes(call)), expected);
  }
}

TEST_F(Sparsely, ChecksTheRoutes) {
  const Call call = with(Vsa{});
  const Plan planned = plan_route(call.in, call.options);
  const Buffer workspace = pool.buffer(planned.workspace_bytes());
  const auto into = [&](const Tensor& routes) {
    return [&, routes] { route(planned, call.in, routes, workspace); };
  };
  EXPECT_TRUE(refused("= [2, 4, 8, 8]", into(pool.tensor(kBool, {2, 4, 4, 4}))));
  EXPECT_TRUE(
      refused<TypeError>("routes has dtype int32", into(pool.tensor(kInt32, {2, 4, 8, 8}))));
  EXPECT_TRUE(refused("contiguous", into(slice(pool.tensor(kBool, {2, 4, 8, 9}), 3, 0, 8))));
  EXPECT_TRUE(refused("routes overlaps k", into(Tensor::contiguous(k.data, kBool, {2, 4, 8, 8}))));
  EXPECT_TRUE(refused("workspace has 0 bytes",
                      [&] { route(planned, call.in, pool.tensor(kBool, {2, 4, 8, 8}), {}); }));
}

TEST_F(Sparsely, KeepsEachPlanToItsCall) {
  const Call call = with(Sol{});
  const Plan whole = plan(call.in, call.options);
  const Plan routing = plan_route(call.in, call.options);
  EXPECT_TRUE(refused("route needs one from plan_route", [&] { route(whole, call.in, out, {}); }));
  EXPECT_TRUE(refused("plan is from plan_route", [&] { attention(routing, call.in, {out}, {}); }));
  EXPECT_TRUE(refused("plan is from plan_route", [&] { attend(routing, call.in, {}, {out}, {}); }));
  EXPECT_TRUE(refused("sparse is missing", [&] { plan_route(call.in, {}); }));
  EXPECT_TRUE(refused("only a sparse plan", [&] { route_shape(plan(call.in)); }));
  using Missing = NotImplementedError;
  const KvFormat format = plan_prepare(call.in);
  EXPECT_TRUE(refused<Missing>("prepare is a stage", [&] { plan_prepare(call.in, call.options); }));
  EXPECT_TRUE(
      refused<Missing>("attend is a stage", [&] { plan_attend(format, call.in, call.options); }));
  EXPECT_TRUE(refused<Missing>("a gate", [&] { plan_attend(format, {.q = q, .gate = q}); }));
}

TEST_F(Sparsely, TakesEmptyTensors) {
  for (const Sparse& sparse : std::vector<Sparse>{Vsa{}, Sol{}, SkipSoftmax{9}, BlockSparse{}}) {
    for (int axis = 0; axis < 3; ++axis) {
      Call call = with(sparse);
      call.in.q.shape[axis] = call.in.k.shape[axis] = call.in.v.shape[axis] = 0;
      if (axis == 1) call.options.grid = Grid{0, 6, 7};
      if (call.in.pattern) call.pattern().blocks = pool.mask({});
      EXPECT_EQ(plan(call.in, call.options).kernel(), "none");
      EXPECT_TRUE(values(pool.run(call.in, call.options).out).empty());
      EXPECT_TRUE(values(routes(call)).empty());
    }
  }
}

TEST_F(Sparsely, GivesZerosWithoutKeys) {
  for (const Sparse& sparse : {Sparse{SkipSoftmax{9}}, Sparse{BlockSparse{}}}) {
    Call call = with(sparse);
    call.in.k = call.in.v = described(kBFloat16, {2, 0, 2, 16});
    if (call.in.pattern)
      call.in.pattern = {kMask, described(kBool, {4, 0}), {}, call.in.k, call.in.k};
    const Outputs result = pool.run(call.in, call.options);
    EXPECT_EQ(values(result.out), std::vector<double>(2 * 210 * 4 * 16, 0));
    EXPECT_EQ(values(result.lse.value_or(out)), std::vector<double>(2 * 4 * 210, -kInf));
    EXPECT_EQ(routes(call).shape, (Index{2, 4, 4, 0}));
  }
}

TEST_F(Sparsely, FoveaCheckNamesAMalformedRow) {
  setenv("FOVEA_CHECK", "1", 1);
  const auto with_entry = [&](const char* says, bool in_indptr, Index where, int value) {
    Call call = with(BlockSparse{});
    call.in.pattern = bsr();
    const Tensor changed = in_indptr ? call.pattern().blocks : call.pattern().indices.value_or(q);
    in_run(call, says, [&](Call&) { store(changed, where, value); });
    EXPECT_TRUE(refused(says, [&] { routes(call); })) << says;
  };
  with_entry("offsets -1 and 2 for query block 0 of batch entry 0, head 0", true, {0, 0, 0}, -1);
  with_entry("offsets 14 and 13 for query block 3 of batch entry 0, head 2", true, {0, 1, 4}, 13);
  with_entry("offsets 30 and 33 for query block 3 of batch entry 1", true, {1, 1, 4}, 33);
  with_entry("indices[19] is 4, in query block 1 of batch entry 1, head 0", false, {19}, 4);
  with_entry("indices[0] is -1", false, {0}, -1);
  with_entry("indices[31] is 0 after 0", false, {31}, 0);

  Call backwards = with(BlockSparse{});
  Tensor indices = slice(pool.lengths({3, 9, 2, 9, 1}), 0, 4, 5);
  indices.shape[0] = 3;
  indices.strides[0] = -2;
  backwards.in.pattern = {kBsr, pool.lengths({0, 0, 3, 3, 3}), indices};
  EXPECT_EQ(load(routes(backwards), {1, 3, 1, 3}), 1);
  unsetenv("FOVEA_CHECK");
}

}  // namespace
}  // namespace fovea::test

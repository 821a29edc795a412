// Windows, softcaps and sinks in the plan and the stages. cpu_kernels_test.cpp has their
// arithmetic.
#include <gtest/gtest.h>

#include "core/plan/plan.hpp"
#include "cpu/attend/key_walk.hpp"
#include "reference.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using enum DType;

class Modifiers : public testing::Test {
 protected:
  static constexpr std::int64_t kQueries = 150, kKeys = 600;

  Pool pool;
  Inputs inputs{.q = pool.normal(kFloat16, {1, kQueries, 2, 32}),
                .k = pool.normal(kFloat16, {1, kKeys, 1, 32}),
                .v = pool.normal(kFloat16, {1, kKeys, 1, 32}, 1)};
  Tensor sinks = pool.normal(kFloat32, {2}, 4);
};

TEST_F(Modifiers, AWindowLosesTheSidesThatHideNothing) {
  const auto planned = [&](Window window, bool causal = false) {
    const Plan made = plan(inputs, {.causal = causal, .window = window});
    return std::pair(made.data().problem.window, made.data().problem.causal);
  };
  EXPECT_EQ(planned({kKeys - 1, kQueries - 1}), std::pair(Window{}, false));
  EXPECT_EQ(planned({kKeys - 2, kQueries - 2}), std::pair(Window{kKeys - 2, kQueries - 2}, false));
  EXPECT_EQ(planned({5, 0}), std::pair(Window{.left = 5}, true));
  EXPECT_EQ(planned({5, 9}, true), std::pair(Window{.left = 5}, true));
}

TEST_F(Modifiers, AWindowsWalkLeavesOutTheBlocksThatItHides) {
  const Options options{.window = {70, 10}};
  const KvFormat format = plan_prepare(inputs);
  const Buffer prepared = pool.buffer(format.bytes);
  prepare(format, inputs, Layout::kNHD, prepared);
  const Plan planned = plan_attend(format, inputs, options);
  detail::AttendArgs args;
  args.prepared = prepared.data;
  const cpu::KvStorage storage(format);
  // These queries stand at keys 450 to 465, and see keys 380 to 475.
  const cpu::TileJob job{planned.data().problem, args, storage, {}, {0, 0, 0}, 16, 0, 0, kQueries};
  const cpu::RangeWalk walk(job);
  EXPECT_EQ(walk.block(0), 5);
  EXPECT_EQ(walk.steps(), 3);
  EXPECT_EQ(cpu::RangeWalk(job, detail::kSkipKeys).block(0), 4);
}

TEST_F(Modifiers, AWindowMaySeeOnlyKeysThatAMaskLowers) {
  inputs.mask =
      fill(pool.tensor(kFloat32, {kKeys}), [](const Index& i) { return i[0] < 9 ? 0 : -2000; });
  fill(slice(inputs.k, 1, 0, 9), [](const Index&) { return 0; });
  const Options options{.quant = Sage{}, .window = {50, 50}};
  EXPECT_TRUE(call_matches(inputs, options));
  EXPECT_TRUE(refused<NotImplementedError>("window is given", [&] {
    plan_attend(plan_prepare(inputs, options), {.q = inputs.q}, options);
  }));
}

TEST_F(Modifiers, AttendTakesThemAll) {
  inputs.sinks = sinks;
  for (const auto& quant : {std::optional<Sage>{}, std::optional(Sage{.smooth = false})}) {
    const Options options{.quant = quant, .window = {100, 7}, .softcap = 1.5};
    const KvFormat format = plan_prepare(inputs, options);
    const Buffer prepared = pool.buffer(format.bytes);
    prepare(format, inputs, Layout::kNHD, prepared);
    const Plan planned = plan_attend(format, inputs, options);
    const Outputs outputs = pool.outputs(inputs.q, kFloat32);
    attend(planned, inputs, prepared, outputs, pool.buffer(planned.workspace_bytes()));
    EXPECT_TRUE(matches(outputs, reference(inputs, options), quant ? k8BitBounds : kExactBounds));
  }
}

TEST_F(Modifiers, ASoftcapKeepsKeysUnsmoothed) {
  inputs.k = pool.normal(kFloat16, {1, kKeys, 1, 32}, 2);
  const Options options{.quant = Sage{}, .softcap = 3};
  EXPECT_TRUE(call_matches(inputs, options));
  EXPECT_NE(plan(inputs, options).reason().find("K is not smoothed"), std::string::npos);
  EXPECT_TRUE(refused("keys were smoothed",
                      [&] { plan_attend(plan_prepare(inputs, options), inputs, options); }));
}

TEST_F(Modifiers, SkipSoftmaxTakesAWindowAndSinks) {
  inputs.sinks = sinks;
  EXPECT_TRUE(call_matches(inputs, {.sparse = SkipSoftmax{1e-20}, .window = {130, 20}}));
}

TEST_F(Modifiers, BadValuesAreRefused) {
  EXPECT_TRUE(refused("window is (3, -2)", [&] { plan(inputs, {.window = {3, -2}}); }));
  for (const double softcap : {0.0, -1.0, kInf, kNan}) {
    EXPECT_TRUE(refused("softcap is", [&] { plan(inputs, {.softcap = softcap}); })) << softcap;
  }
  inputs.sinks = slice(sinks, 0, 0, 1);
  EXPECT_TRUE(refused("sinks has shape [1]", [&] { plan(inputs); }));
  inputs.sinks = pool.tensor(kFloat16, {2});
  EXPECT_TRUE(refused<TypeError>("sinks has dtype float16", [&] { plan(inputs); }));
}

TEST_F(Modifiers, RoutedModesRefuseThem) {
  const auto absent = [](const char* says, const Inputs& in, const Options& options) {
    return refused<NotImplementedError>(says, [&] { plan(in, options); });
  };
  Inputs with_sinks = inputs;
  with_sinks.sinks = sinks;
  for (const Sparse& mode : {Sparse(Vsa{}), Sparse(Sol{}), Sparse(BlockSparse{})}) {
    EXPECT_TRUE(absent("window is given", inputs, {.sparse = mode, .window = {1, 1}}));
    EXPECT_TRUE(absent("softcap is given", inputs, {.sparse = mode, .softcap = 1}));
    EXPECT_TRUE(absent("sinks is given", with_sinks, {.sparse = mode}));
  }
  EXPECT_TRUE(absent("softcap is 1", inputs, {.sparse = SkipSoftmax{}, .softcap = 1}));
  EXPECT_TRUE(refused<NotImplementedError>(
      "window is given", [&] { plan_route(inputs, {.sparse = SkipSoftmax{}, .window = {1, 1}}); }));
}

}  // namespace
}  // namespace fovea::test

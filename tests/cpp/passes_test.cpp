// Only a call of over 512 MiB takes two passes by itself, so these tests halve small plans.
#include "core/plan/passes.hpp"

#include <gtest/gtest.h>

#include "arrays.hpp"
#include "core/plan/plan.hpp"

namespace fovea::test {
namespace {

using enum DType;

/// The whole plan's workspace is large enough for a half.
Plan in_two_passes(const Plan& whole) {
  detail::PlanData data = whole.data();
  data.passes = 2;
  data.pass = detail::problem_of_pass(*data.engine, data.problem, data.passes);
  return Plan(std::make_shared<detail::PlanData>(data));
}

/// Two batch entries of 210 tokens, with 8 heads over 4.
class Passes : public testing::TestWithParam<Layout> {
 protected:
  Tensor activation(std::int64_t heads, std::int64_t tokens = 210) {
    const Tensor x = pool.normal(kBFloat16, {2, tokens, heads, 16});
    return GetParam() == Layout::kNHD ? x : swap_layout(x);
  }

  void expect_the_bits_of_one_pass(Options options) {
    options.quant = Sage{};
    options.layout = GetParam();
    const Plan whole = plan(inputs, options);
    const auto run = [&](const Plan& planned) {
      Outputs outputs = pool.outputs(inputs.q, kFloat32, GetParam());
      if (inputs.gate) outputs.lse.reset();
      attention(planned, inputs, outputs, pool.buffer(planned.workspace_bytes()));
      return std::pair(values(outputs.out), values(outputs.lse.value_or(outputs.out)));
    };
    EXPECT_EQ(run(in_two_passes(whole)), run(whole));
  }

  Pool pool;
  Inputs inputs{activation(8), activation(4), activation(4)};
};

TEST_P(Passes, MasksLengthsAndSinks) {
  inputs.kv_lengths = pool.lengths({210, 99});
  inputs.sinks = pool.normal(kFloat32, {8});
  for (const Tensor& mask : {pool.mask({2, 8, 210, 210}), pool.normal(kFloat16, {8, 1, 210}),
                             pool.mask({210, 210}), pool.mask({2, 1, 1, 210})}) {
    inputs.mask = mask;
    expect_the_bits_of_one_pass({});
  }
}

TEST_P(Passes, Gates) {
  inputs.gate = activation(8);
  inputs.fine_gate = activation(8);
  expect_the_bits_of_one_pass({.sparse = Vsa{0.5}, .grid = Grid{5, 6, 7}});
}

TEST_P(Passes, PatternsAndSummaries) {
  for (const std::int64_t heads : {1, 4, 8}) {
    inputs.pattern = {.blocks = pool.mask({heads, 4, 4}, 0.5),
                      .k_summary = activation(4, 4),
                      .v_summary = activation(4, 4)};
    expect_the_bits_of_one_pass({.sparse = BlockSparse{}});
  }
  // Every row visits one block, which depends on its head.
  inputs.pattern = {
      .format = PatternFormat::kBsr,
      .blocks = fill(pool.tensor(kInt32, {8, 5}), [](const Index& i) { return 4 * i[0] + i[1]; }),
      .indices = fill(pool.tensor(kInt32, {32}), [](const Index& i) { return i[0] / 4 % 3; })};
  expect_the_bits_of_one_pass({.sparse = BlockSparse{}});
}

INSTANTIATE_TEST_SUITE_P(Layouts, Passes, testing::Values(Layout::kNHD, Layout::kHND));

}  // namespace
}  // namespace fovea::test

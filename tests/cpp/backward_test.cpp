// The backward pass against differences of the forward one, in passes, and its refusals.
#include <gtest/gtest.h>

#include "arrays.hpp"
#include "core/plan/passes.hpp"
#include "core/plan/plan.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using enum DType;

/// The whole plan's workspace is large enough for a part.
Plan in_passes(const Plan& whole, int passes) {
  detail::PlanData data = whole.data();
  data.passes = passes;
  data.pass = detail::problem_of_pass(*data.engine, data.problem, passes);
  return Plan(std::make_shared<detail::PlanData>(data));
}

/// Two batch entries of 210 tokens, with 8 heads over 4, in fp32.
class Backward : public testing::Test {
 protected:
  Tensor activation(std::int64_t heads) { return pool.normal(kFloat32, {2, 210, heads, 12}); }
  Tensor like(const Tensor& x) {
    return pool.tensor(x.dtype, {x.shape[0], x.shape[1], x.shape[2], x.shape[3]});
  }

  void use_vsa(double sparsity) {
    options = {.sparse = Vsa{sparsity}, .grid = Grid{5, 6, 7}};
    inputs.gate = activation(8);
    inputs.fine_gate = activation(8);
    d_outputs.lse.reset();
  }

  Outputs forward(int passes = 1) {
    const Plan planned = in_passes(plan(inputs, options), passes);
    Outputs outputs = pool.outputs(inputs.q, kFloat32);
    if (inputs.gate) outputs.ungated = like(inputs.q);
    if (options.sparse) {
      const auto [batch, heads, rows, words] = route_bits_shape(planned);
      outputs.routes = pool.tensor(kInt32, {batch, heads, rows, words});
    }
    attention(planned, inputs, outputs, pool.buffer(planned.workspace_bytes()));
    return outputs;
  }

  InputGradients empty_gradients() {
    InputGradients d{like(inputs.q), like(inputs.k), like(inputs.v)};
    if (inputs.gate) d.gate = like(inputs.q);
    if (inputs.fine_gate) d.fine_gate = like(inputs.q);
    return d;
  }

  InputGradients run(const Outputs& outputs, const InputGradients& d, int passes = 1) {
    const Plan planned = in_passes(plan_backward(inputs, options), passes);
    backward(planned, inputs, outputs, d_outputs, d, pool.buffer(planned.workspace_bytes()));
    return d;
  }

  static double dot(const Tensor& a, const Tensor& b) {
    double sum = 0;
    for_each_index(a, [&](const Index& i) { sum += load(a, i) * load(b, i); });
    return sum;
  }

  double loss() {
    const Outputs outputs = forward();
    const double of_lse = outputs.lse && d_outputs.lse ? dot(*outputs.lse, *d_outputs.lse) : 0;
    return dot(outputs.out, d_outputs.out) + of_lse;
  }

  /// A gradient's product with a random direction is the loss's slope along that.
  void expect_slope(Tensor& x, const Tensor& gradient) {
    constexpr double kStep = 0.01;
    const Tensor original = x;
    const Tensor direction = activation(x.shape[2]);
    const auto loss_at = [&](double step) {
      x = fill(like(x),
               [&](const Index& i) { return load(original, i) + step * load(direction, i); });
      return loss();
    };
    const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
    x = original;
    EXPECT_NEAR(dot(gradient, direction), slope, 2e-3 * std::sqrt(dot(gradient, gradient)));
  }

  void expect_slopes() {
    const InputGradients d = run(forward(), empty_gradients());
    expect_slope(inputs.q, d.q);
    expect_slope(inputs.k, d.k);
    expect_slope(inputs.v, d.v);
    if (inputs.gate && d.gate) expect_slope(*inputs.gate, *d.gate);
    if (inputs.fine_gate && d.fine_gate) expect_slope(*inputs.fine_gate, *d.fine_gate);
  }

  void expect_the_bits_of_one_pass() {
    const auto all = [&](int forward_passes, int passes) {
      const InputGradients d = run(forward(forward_passes), empty_gradients(), passes);
      return std::array{values(d.q), values(d.k), values(d.v), values(d.gate.value_or(d.q)),
                        values(d.fine_gate.value_or(d.q))};
    };
    EXPECT_EQ(all(2, 4), all(1, 1));
  }

  Pool pool;
  Inputs inputs{activation(8), activation(4), activation(4)};
  Options options;
  OutputGradients d_outputs{activation(8), pool.normal(kFloat32, {2, 8, 210})};
};

TEST_F(Backward, Dense) {
  inputs.mask = pool.normal(kFloat32, {2, 1, 1, 210});
  inputs.kv_lengths = pool.lengths({210, 150});
  inputs.sinks = pool.normal(kFloat32, {8});
  options.window = {100, 20};
  expect_slopes();
  expect_the_bits_of_one_pass();
}

TEST_F(Backward, Pattern) {
  options.sparse = BlockSparse{};
  inputs.pattern = {.blocks = fill(pool.tensor(kBool, {2, 8, 4, 4}), [](const Index& i) {
                      return (i[0] + i[1] + i[2] + i[3]) % 3 != 0;
                    })};
  expect_slopes();
  expect_the_bits_of_one_pass();
}

TEST_F(Backward, Gates) {
  use_vsa(0);  // No step can then change the routes.
  expect_slopes();
  use_vsa(0.5);
  expect_the_bits_of_one_pass();
}

TEST_F(Backward, LargeCallsTakeUpToFourPasses) {
  const auto passes = [](std::int64_t tokens, std::int64_t heads) {
    const Tensor x = Tensor::contiguous(nullptr, kBFloat16, {1, tokens, heads, 128});
    return plan_backward({x, x, x}).data().passes;
  };
  EXPECT_EQ(passes(4096, 24), 1);
  EXPECT_EQ(passes(20000, 24), 2);
  EXPECT_EQ(passes(75600, 40), 4);
  EXPECT_EQ(passes(75600, 9), 3);
  EXPECT_EQ(passes(75600, 7), 1);
}

TEST_F(Backward, NamesWhatItHasNoKernelFor) {
  const auto refuses = [&](const char* cause, const Options& given) {
    return refused<NotImplementedError>(cause, [&] { plan_backward(inputs, given); });
  };
  EXPECT_TRUE(refuses("softcap is 5", {.softcap = 5}));
  EXPECT_TRUE(refuses("sparse is Sol", {.sparse = Sol{}}));
  EXPECT_TRUE(refuses("sparse is SkipSoftmax", {.sparse = SkipSoftmax{}}));
  inputs.mask = pool.mask({210, 210});
  EXPECT_TRUE(refuses("varies by head or query", {}));
}

TEST_F(Backward, ChecksWhatTheForwardPassLeft) {
  use_vsa(0.5);
  const Outputs whole = forward();
  const auto without = [&](std::optional<Tensor> Outputs::* member) {
    return [=, this] {
      Outputs outputs = whole;
      (outputs.*member).reset();
      run(outputs, empty_gradients());
    };
  };
  EXPECT_TRUE(refused("lse is missing", without(&Outputs::lse)));
  EXPECT_TRUE(refused("routes is missing", without(&Outputs::routes)));
  EXPECT_TRUE(refused("ungated is missing", without(&Outputs::ungated)));
  Outputs cut = whole;
  cut.routes = pool.tensor(kInt32, {2, 8, 3, 1});
  EXPECT_TRUE(refused("routes has shape", [&] { run(cut, empty_gradients()); }));
  EXPECT_TRUE(refused("backward needs one from plan_backward", [&] {
    backward(plan(inputs, options), inputs, whole, d_outputs, empty_gradients(), {});
  }));
}

TEST_F(Backward, ChecksTheGradients) {
  const Outputs outputs = forward();
  const auto with = [&](auto change) {
    return [=, this] {
      InputGradients d = empty_gradients();
      change(d);
      run(outputs, d);
    };
  };
  using D = InputGradients&;
  EXPECT_TRUE(refused("d_inputs.k has shape", with([](D d) { d.k = d.q; })));
  EXPECT_TRUE(refused("d_inputs.k overlaps d_inputs.v", with([](D d) { d.v = d.k; })));
  EXPECT_TRUE(refused("d_inputs.q overlaps out", with([&](D d) { d.q = outputs.out; })));
  EXPECT_TRUE(refused("d_inputs.gate is given but gate is not", with([](D d) { d.gate = d.q; })));
  EXPECT_TRUE(refused<TypeError>("d_inputs.v has dtype", with([](D d) { d.v.dtype = kFloat16; })));
  EXPECT_TRUE(refused("workspace has 0 bytes", [&] {
    backward(plan_backward(inputs), inputs, outputs, d_outputs, empty_gradients(), {});
  }));
}

TEST_F(Backward, TheForwardPassRefusesOutputsThatItLacks) {
  const auto attend_into = [&](const Outputs& outputs) {
    return [=, this] { attention(plan(inputs), inputs, outputs, {}); };
  };
  const Tensor out = like(inputs.q);
  EXPECT_TRUE(refused("dense attention follows none", attend_into({.out = out, .routes = out})));
  EXPECT_TRUE(refused("there is no gate", attend_into({.out = out, .ungated = out})));
}

}  // namespace
}  // namespace fovea::test

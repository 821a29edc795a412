// A worked example. The Python tests have each model's form, on every backend.
#include <gtest/gtest.h>

#include "arrays.hpp"

namespace fovea::test {
namespace {

using enum DType;

TEST(NormRope, TurnsEachPairOfANormalisedToken) {
  Pool pool;
  // Heads of 1 and of 7 have a mean square of 25 together.
  const Tensor x =
      fill(pool.tensor(kBFloat16, {1, 1, 2, 16}), [](const Index& i) { return 1 + 6 * i[2]; });
  const Tensor out = pool.tensor(kFloat32, {1, 1, 2, 16});
  const Tensor weight = fill(pool.tensor(kFloat16, {32}), [](const Index& i) { return i[0]; });
  // A quarter turn takes (a, b) to (-b, a).
  NormRope how{.weight = weight,
               .eps = 0,
               .cos = fill(pool.tensor(kFloat32, {8}), [](const Index&) { return 0; }),
               .sin = fill(pool.tensor(kFloat32, {8}), [](const Index&) { return 1; })};
  norm_rope(x, how, out);
  EXPECT_NEAR(load(out, {0, 0, 1, 2}), -19 * 7 / 5.0, 1e-5);
  EXPECT_NEAR(load(out, {0, 0, 1, 3}), 18 * 7 / 5.0, 1e-5);

  how.weight = slice(weight, 0, 0, 16);
  how.pairs = RopePairs::kSplit;
  norm_rope(x, how, out);
  EXPECT_NEAR(load(out, {0, 0, 1, 2}), -10, 1e-5);
  EXPECT_NEAR(load(out, {0, 0, 1, 10}), 2, 1e-5);

  how.weight = pool.tensor(kInt32, {16});
  EXPECT_THROW(norm_rope(x, how, out), TypeError);
}

TEST(NormRope, GradientsOfAWorkedExample) {
  Pool pool;
  // Each of three tokens is (1, 7), with a mean square of 25, and its gradient is (1, 0).
  const Tensor x =
      fill(pool.tensor(kBFloat16, {1, 3, 1, 2}), [](const Index& i) { return 1 + 6 * i[3]; });
  const Tensor out_grad =
      fill(pool.tensor(kFloat16, {1, 3, 1, 2}), [](const Index& i) { return 1 - i[3]; });
  NormRope how{.weight = fill(pool.tensor(kFloat32, {2}), [](const Index&) { return 2; }),
               .eps = 0};
  const Tensor weight_grad = pool.tensor(kFloat32, {2});
  const NormRopeGradients grads{pool.tensor(kFloat32, {1, 3, 1, 2}), weight_grad};
  const Buffer workspace = pool.buffer(norm_rope_backward_bytes(x));
  norm_rope_backward(x, how, out_grad, grads, workspace);
  EXPECT_NEAR(load(grads.x, {0, 2, 0, 0}), 2 / 5.0 - 1 / 125.0, 1e-6);
  EXPECT_NEAR(load(grads.x, {0, 2, 0, 1}), -7 / 125.0, 1e-6);
  EXPECT_NEAR(load(weight_grad, {0}), 3 / 5.0, 1e-6);
  EXPECT_EQ(load(weight_grad, {1}), 0);

  EXPECT_THROW(norm_rope_backward(x, how, out_grad, grads), ValueError);
  EXPECT_THROW(norm_rope_backward(x, how, out_grad, {x}), ValueError);
  EXPECT_THROW(norm_rope_backward(x, how, slice(out_grad, 1, 0, 2), {grads.x}), ValueError);
  EXPECT_THROW(
      norm_rope_backward(x, how, out_grad, {grads.x, slice(weight_grad, 0, 0, 1)}, workspace),
      ValueError);
  how.weight.reset();
  EXPECT_THROW(norm_rope_backward(x, how, out_grad, grads, workspace), ValueError);
}

}  // namespace
}  // namespace fovea::test

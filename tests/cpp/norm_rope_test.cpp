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

}  // namespace
}  // namespace fovea::test

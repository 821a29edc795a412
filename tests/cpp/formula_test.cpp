// Calibration formulas.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "fovea/sparse.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

double at_half(const std::string& formula) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return calibrated_threshold(formula, {{"a", 1000}, {"b", 5}, {"c_2", 2}, {"bad", kInfinity}},
                              0.5);
}

/// The value of a formula without the variable.
double constant(const std::string& text) { return at_half(text + " + 0 * target_sparsity"); }

void expect_refused(const std::string& formula, const char* says) {
  EXPECT_TRUE(refused(says, [&] { at_half(formula); })) << formula;
}

TEST(Formula, GivesTheWorkedExample) {
  const double factor = at_half("a * exp(b * target_sparsity)");
  EXPECT_NEAR(factor, 12182.49, 0.005);
  EXPECT_NEAR(factor / 75600, 0.1611, 0.00005);
}

TEST(Formula, HasPythonsPrecedence) {
  EXPECT_EQ(constant("2 + 3 * 4"), 14);
  EXPECT_EQ(constant("(2 + 3) * 4"), 20);
  EXPECT_EQ(constant("9 - 4 - 2"), 3);
  EXPECT_EQ(constant("24 / 4 / 2 * 5"), 15);
  EXPECT_EQ(constant("2 ** 3 ** 2"), 512);
  EXPECT_EQ(constant("3 * 2 ** 2 * 5"), 60);
  EXPECT_EQ(constant("-2 ** 2"), -4);
  EXPECT_EQ(constant("(-2) ** 2"), 4);
  EXPECT_EQ(constant("2 ** -1 * 6"), 3);
  EXPECT_EQ(constant("1 - -+-3"), -2);
}

TEST(Formula, ReadsNumbersNamesAndFunctions) {
  EXPECT_EQ(constant("1.5e2 + .25 + 2. + 5E-1"), 152.75);
  EXPECT_EQ(constant("pow(c_2, b - 2) + sqrt (16)"), 12);
  EXPECT_DOUBLE_EQ(constant("log(exp(3))"), 3);
  EXPECT_EQ(at_half("\ta*\r\n target_sparsity\r\n"), 500);
}

TEST(Formula, NamesAFaultOfSyntax) {
  expect_refused("", "expected a number, a name or ( but the formula ends");
  expect_refused("a ^ target_sparsity", "** or the end at character 3, not '^'");
  expect_refused("2target_sparsity", "at character 2, not 't'");
  expect_refused("a * * target_sparsity", "at character 5, not '*'");
  expect_refused("a // target_sparsity", "at character 4, not '/'");
  expect_refused("(target_sparsity", "expected ) but the formula ends");
  expect_refused("target_sparsity)", "not ')'");
  expect_refused("pow(target_sparsity)", "expected , at character 20");
  expect_refused("exp(target_sparsity, 2)", "expected ) at character 20");
  expect_refused("target_sparsity.real", "not '.'");
  expect_refused(". * target_sparsity", "expected a number");
  expect_refused("1e999 * target_sparsity", "range of float64");
  expect_refused("a \xc3\x97 b", R"(formula is 'a \xc3\x97 b')");
}

TEST(Formula, KnowsOnlyItsOwnNames) {
  expect_refused("d * target_sparsity", "it uses d, which is neither");
  expect_refused("inf * target_sparsity", "it uses inf");
  expect_refused("sin(target_sparsity)", "it calls sin");
  expect_refused("a * exp(b)", "it must use target_sparsity");
  EXPECT_TRUE(refused("coefficients has one named target_sparsity", [] {
    calibrated_threshold("target_sparsity", {{"target_sparsity", 1}}, 0.5);
  }));
}

TEST(Formula, RefusesEveryStepThatIsNotFinite) {
  expect_refused("1 / (1 / (target_sparsity - 0.5))", "0.5, a quotient gives inf");
  expect_refused("1 / exp(a / target_sparsity)", "exp gives inf");
  expect_refused("log(target_sparsity - 0.5)", "log gives -inf");
  expect_refused("sqrt(-target_sparsity)", "sqrt gives nan");
  expect_refused("(-1) ** target_sparsity", "a power gives nan");
  expect_refused("pow(a, a) * target_sparsity", "pow gives inf");
  expect_refused("1e308 * a * target_sparsity", "a product gives inf");
  expect_refused("1e308 + 1e308 + target_sparsity", "a sum gives inf");
  expect_refused("-1e308 - 1e308 + target_sparsity", "a difference gives -inf");
  expect_refused("target_sparsity / bad", "coefficient bad is inf");
  for (const double target : {-0.01, 1.0000001, std::nan("")}) {
    EXPECT_TRUE(refused("expected 0 to 1", [&] { calibrated_threshold("1", {}, target); }));
  }
}

TEST(Formula, HasLimits) {
  const auto nested = [](int depth) {
    return std::string(depth, '(') + "target_sparsity" + std::string(depth, ')');
  };
  EXPECT_EQ(at_half(nested(32)), 0.5);
  expect_refused(nested(33), "the limit is 32 levels");
  expect_refused(std::string(1000, '-') + "target_sparsity", "the limit is 32 levels");
  std::string formula = "target_sparsity";
  formula.resize(1024, ' ');
  EXPECT_EQ(at_half(formula), 0.5);
  expect_refused(formula + ' ', "formula has 1025 bytes; the limit is 1024");
}

TEST(Formula, GivesAFiniteValueOrARefusalForAnyText) {
  const std::vector<std::string> tokens{
      "target_sparsity",   "a", "0", ".", "1e", "-", "*", "/", "(", ")", ",", "pow(", "log(", " ",
      std::string(1, '\0')};
  std::mt19937 random(0);
  int accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string formula = "target_sparsity *";
    for (auto count = random() % 6; count > 0; --count) formula += tokens[random() % tokens.size()];
    try {
      EXPECT_TRUE(std::isfinite(at_half(formula))) << formula;
      ++accepted;
    } catch (const ValueError& error) {
      EXPECT_TRUE(std::string(error.what()).starts_with("formula is")) << error.what();
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace fovea::test

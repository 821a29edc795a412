// Calibration formulas: arithmetic with Python's precedence, evaluated by recursive descent.
#include <algorithm>
#include <cmath>

#include "core/check/messages.hpp"

namespace fovea {

using namespace detail;

namespace {

constexpr std::size_t kMaxLength = 1024;
constexpr int kMaxDepth = 32;
constexpr std::string_view kTarget = "target_sparsity";

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

/// Text from a file, made safe to print: all but visible ASCII is escaped.
std::string printable(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string shown;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= ' ' && byte <= '~') {
      shown += c;
    } else {
      shown += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
    }
  }
  return shown;
}

class Evaluator {
 public:
  Evaluator(std::string_view text, const std::map<std::string, double>& coefficients, double target)
      : text_(text), coefficients_(coefficients), target_(target) {}

  double run() {
    const double value = sum();
    if (!rest().empty()) expected("+, -, *, /, ** or the end");
    if (!used_target_) refuse("it must use ", kTarget);
    return value;
  }

 private:
  double sum() {
    double value = product();
    while (true) {
      if (take("+")) {
        value = finite(value + product(), "a sum");
      } else if (take("-")) {
        value = finite(value - product(), "a difference");
      } else {
        return value;
      }
    }
  }

  double product() {
    double value = factor();
    while (true) {
      if (take("*")) {
        value = finite(value * factor(), "a product");
      } else if (take("/")) {
        value = finite(value / factor(), "a quotient");
      } else {
        return value;
      }
    }
  }

  /// Every recursion passes through here. A power binds tighter than a sign on its left.
  double factor() {
    if (depth_++ > kMaxDepth)
      refuse("it is nested too deeply; the limit is ", kMaxDepth, " levels");
    double value = 0;
    if (take("-")) {
      value = -factor();
    } else if (take("+")) {
      value = factor();
    } else {
      value = operand();
      if (take("**")) value = finite(std::pow(value, factor()), "a power");
    }
    --depth_;
    return value;
  }

  double operand() {
    if (take("(")) return sum_until(")");
    const std::string_view text = rest();
    const char first = text.empty() ? ' ' : text.front();
    if (is_digit(first) || first == '.') return number(text);
    if (!is_letter(first)) expected("a number, a name or (");
    std::size_t length = 1;
    while (length < text.size() && (is_letter(text[length]) || is_digit(text[length]))) ++length;
    position_ += length;
    const std::string_view name = text.substr(0, length);
    return take("(") ? call(name) : variable(name);
  }

  double number(std::string_view text) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{}) expected("a number within the range of float64");
    position_ += end - text.data();
    return value;
  }

  double call(std::string_view name) {
    if (name == "exp") return finite(std::exp(sum_until(")")), "exp");
    if (name == "log") return finite(std::log(sum_until(")")), "log");
    if (name == "sqrt") return finite(std::sqrt(sum_until(")")), "sqrt");
    if (name != "pow") refuse("it calls ", name, ", but the functions are exp, log, sqrt and pow");
    const double base = sum_until(",");
    return finite(std::pow(base, sum_until(")")), "pow");
  }

  double variable(std::string_view name) {
    if (name == kTarget) {
      used_target_ = true;
      return target_;
    }
    const auto found = coefficients_.find(std::string(name));
    if (found == coefficients_.end()) {
      refuse("it uses ", name, ", which is neither ", kTarget, " nor a coefficient with a number");
    }
    if (!std::isfinite(found->second)) {
      refuse("coefficient ", name, " is ", found->second, ", but it must be finite");
    }
    return found->second;
  }

  double sum_until(std::string_view closing) {
    const double value = sum();
    if (!take(closing)) expected(closing);
    return value;
  }

  /// What is left, after any blanks.
  std::string_view rest() {
    position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
    return text_.substr(position_);
  }

  bool take(std::string_view token) {
    if (!rest().starts_with(token)) return false;
    position_ += token.size();
    return true;
  }

  /// Every step is checked, since a later one could hide the fault: 1 / inf is 0.
  double finite(double value, const char* step) const {
    if (!std::isfinite(value)) {
      refuse("at ", kTarget, " ", Exact{target_}, ", ", step, " gives ",
             std::isnan(value) ? std::abs(value) : value, ", but every step must be finite");
    }
    return value;
  }

  [[noreturn]] void expected(std::string_view what) const {
    if (position_ == text_.size()) refuse("expected ", what, " but the formula ends");
    refuse("expected ", what, " at character ", position_ + 1, ", not '",
           printable(text_.substr(position_, 1)).c_str(), "'");
  }

  template <class... Pieces>
  [[noreturn]] void refuse(Pieces... pieces) const {
    fail("formula is '", printable(text_).c_str(), "'; ", pieces...);
  }

  std::string_view text_;
  const std::map<std::string, double>& coefficients_;
  double target_;
  std::size_t position_ = 0;
  int depth_ = 0;
  bool used_target_ = false;
};

}  // namespace

double calibrated_threshold(std::string_view formula,
                            const std::map<std::string, double>& coefficients,
                            double target_sparsity) {
  if (std::isnan(target_sparsity) || target_sparsity < 0 || target_sparsity > 1) {
    fail(kTarget, " is ", Exact{target_sparsity}, "; expected 0 to 1");
  }
  if (formula.size() > kMaxLength) {
    fail("formula has ", formula.size(), " bytes; the limit is ", kMaxLength);
  }
  if (coefficients.contains(std::string(kTarget))) {
    fail("coefficients has one named ", kTarget, ", the formula's variable; rename or remove it");
  }
  return Evaluator(formula, coefficients, target_sparsity).run();
}

}  // namespace fovea

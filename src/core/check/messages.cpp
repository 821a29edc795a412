#include "core/check/messages.hpp"

#include <array>
#include <charconv>
#include <cstddef>
#include <initializer_list>

namespace fovea::detail {
namespace {

// A caller can cast any byte to an enumeration, and the refusal has to print it.
template <class Enum>
std::ostream& spell(std::ostream& os, Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? os << names.begin()[index] : os << "unknown (" << index << ')';
}

}  // namespace

std::ostream& operator<<(std::ostream& os, Name name) {
  if (name.part >= 0) os << "parts[" << name.part << "].";
  return os << name.text;
}

std::ostream& operator<<(std::ostream& os, Dims dims) {
  os << '[';
  for (std::size_t i = 0; i < dims.size(); ++i) os << (i == 0 ? "" : ", ") << dims[i];
  return os << ']';
}

std::ostream& operator<<(std::ostream& os, DType dtype) {
  return spell(os, dtype, {"bfloat16", "float16", "float32", "bool", "int32", "float8_e4m3fn"});
}

std::ostream& operator<<(std::ostream& os, Device device) {
  spell(os, device.type, {"cpu", "cuda"});
  return device == Device{} ? os : os << ':' << device.index;
}

std::ostream& operator<<(std::ostream& os, Layout layout) {
  return spell(os, layout, {"NHD", "HND"});
}

std::ostream& operator<<(std::ostream& os, Backend backend) {
  return spell(os, backend, {"auto", "cpu", "sm90", "sm80"});
}

std::ostream& operator<<(std::ostream& os, Exact number) {
  std::array<char, 32> text{};
  std::to_chars(text.data(), text.data() + text.size() - 1, number.value);
  return os << text.data();
}

std::ostream& operator<<(std::ostream& os, Grid grid) {
  return os << '(' << grid.frames << ", " << grid.rows << ", " << grid.columns << ')';
}

std::ostream& operator<<(std::ostream& os, TokenRange range) {
  return os << '(' << range.start << ", " << range.stop << ')';
}

std::ostream& operator<<(std::ostream& os, TokenOrder order) {
  return spell(os, order, {"native", "morton", "hilbert"});
}

std::ostream& operator<<(std::ostream& os, Window window) {
  return os << '(' << window.left << ", " << window.right << ')';
}

}  // namespace fovea::detail

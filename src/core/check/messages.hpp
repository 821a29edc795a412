// How refusals spell things. Nothing here runs unless a call fails or is asked to explain itself.
#pragma once

#include <charconv>
#include <ostream>
#include <span>
#include <sstream>

#include "fovea/errors.hpp"
#include "fovea/options.hpp"

namespace fovea::detail {

/// An argument, such as `q` or `parts[2].lse`, kept in pieces until a message needs it.
struct Name {
  const char* text = "";
  int part = -1;
};

/// Printed with all the digits that tell it from its neighbours.
struct Exact {
  double value = 0;
};

using Dims = std::span<const std::int64_t>;

/// The tensor's rank must have been checked.
inline Dims shape_of(const Tensor& t) { return Dims(t.shape).first(t.rank); }
inline Dims strides_of(const Tensor& t) { return Dims(t.strides).first(t.rank); }

// A caller can cast any byte to an enumeration, and the refusal has to print it.
template <class Enum>
inline std::ostream& spell(std::ostream& os, Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? os << names.begin()[index] : os << "unknown (" << index << ')';
}

inline std::ostream& operator<<(std::ostream& os, Name name) {
  if (name.part >= 0) os << "parts[" << name.part << "].";
  return os << name.text;
}

inline std::ostream& operator<<(std::ostream& os, Dims dims) {
  os << '[';
  for (std::size_t i = 0; i < dims.size(); ++i) os << (i == 0 ? "" : ", ") << dims[i];
  return os << ']';
}

inline std::ostream& operator<<(std::ostream& os, DType dtype) {
  return spell(os, dtype, {"bfloat16", "float16", "float32", "bool", "int32", "float8_e4m3fn"});
}

inline std::ostream& operator<<(std::ostream& os, Device device) {
  spell(os, device.type, {"cpu", "cuda"});
  return device == Device{} ? os : os << ':' << device.index;
}

inline std::ostream& operator<<(std::ostream& os, Layout layout) {
  return spell(os, layout, {"NHD", "HND"});
}

inline std::ostream& operator<<(std::ostream& os, Backend backend) {
  return spell(os, backend, {"auto", "cpu", "sm90", "sm80", "sm86"});
}

inline std::ostream& operator<<(std::ostream& os, Exact number) {
  std::array<char, 32> text{};
  std::to_chars(text.data(), text.data() + text.size() - 1, number.value);
  return os << text.data();
}

inline std::ostream& operator<<(std::ostream& os, Grid grid) {
  return os << '(' << grid.frames << ", " << grid.rows << ", " << grid.columns << ')';
}

inline std::ostream& operator<<(std::ostream& os, TokenRange range) {
  return os << '(' << range.start << ", " << range.stop << ')';
}

inline std::ostream& operator<<(std::ostream& os, TokenOrder order) {
  return spell(os, order, {"native", "morton", "hilbert"});
}

inline std::ostream& operator<<(std::ostream& os, Window window) {
  return os << '(' << window.left << ", " << window.right << ')';
}

template <class... Pieces>
std::string concat(Pieces... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

template <class Exception = ValueError, class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Pieces... pieces) {
  throw Exception(concat(pieces...));
}

}  // namespace fovea::detail

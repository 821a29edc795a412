// How refusals spell things. Nothing here runs unless a call fails or is asked to explain itself.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <sstream>
#include <string>

#include "fovea/errors.hpp"
#include "fovea/options.hpp"
#include "fovea/tensor.hpp"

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

std::ostream& operator<<(std::ostream& os, Name name);
std::ostream& operator<<(std::ostream& os, Dims dims);
std::ostream& operator<<(std::ostream& os, DType dtype);
std::ostream& operator<<(std::ostream& os, Device device);
std::ostream& operator<<(std::ostream& os, Layout layout);
std::ostream& operator<<(std::ostream& os, Backend backend);
std::ostream& operator<<(std::ostream& os, Exact number);
std::ostream& operator<<(std::ostream& os, Grid grid);
std::ostream& operator<<(std::ostream& os, TokenRange range);
std::ostream& operator<<(std::ostream& os, TokenOrder order);
std::ostream& operator<<(std::ostream& os, Window window);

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

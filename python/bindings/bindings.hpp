// What the files of fovea._core share: the way from DLPack tensors and names to the C++ API.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "fovea/fovea.hpp"

namespace fovea::python {

namespace nb = nanobind;

/// What a DLPack capsule describes. It is read in place, which takes less of the host's time than
/// an import as `nanobind::ndarray` does.
using Array = nb::dlpack::dltensor;
using MaybeArray = std::optional<Array>;

/// The views are valid while the tensor lives. `name` is the argument's, for messages.
Tensor to_tensor(std::string_view name, const Array& array);
std::optional<Tensor> to_tensor(std::string_view name, const MaybeArray& array);
Buffer to_buffer(std::string_view name, const MaybeArray& array);

/// A `Call` of python/fovea/_call.py, as the C++ API takes it.
struct Call {
  Inputs inputs{};
  Options options{};
};

void bind_call(nb::module_& module);
void bind_parallel(nb::module_& module);

/// The Python spellings of an enumeration, in the order of its values.
template <class Enum, std::size_t N>
struct Names {
  std::string_view argument;
  std::array<std::string_view, N> names;

  [[nodiscard]] std::string_view name(Enum value) const {
    return names.at(static_cast<std::size_t>(value));
  }

  [[nodiscard]] Enum parse(std::string_view text) const {
    for (std::size_t i = 0; i < N; ++i) {
      if (names[i] == text) return static_cast<Enum>(i);
    }
    std::string message = std::string(argument) + " is '" + std::string(text) + "'; use";
    for (std::size_t i = 0; i < N; ++i) {
      message += i + 1 == N ? " or '" : (i == 0 ? " '" : ", '");
      message += std::string(names[i]) + "'";
    }
    throw ValueError(message);
  }
};

constexpr Names<Layout, 2> kLayouts{"layout", {"NHD", "HND"}};
constexpr Names<Backend, 5> kBackends{"backend", {"auto", "cpu", "sm90", "sm80", "sm86"}};
constexpr Names<QkFormat, 2> kQkFormats{"qk", {"int8", "fp8"}};
constexpr Names<PvFormat, 3> kPvFormats{"pv", {"auto", "fp8", "16bit"}};
constexpr Names<SolThreshold, 2> kSolThresholds{"thresh_type", {"diag", "exact"}};
constexpr Names<TokenOrder, 3> kTokenOrders{"token_order", {"native", "morton", "hilbert"}};
constexpr Names<RopePairs, 2> kRopePairs{"pairs", {"interleaved", "split"}};
constexpr Names<DType, 5> kDTypes{"dtype", {"bfloat16", "float16", "float32", "bool", "int32"}};

}  // namespace fovea::python

template <>
struct nanobind::detail::type_caster<fovea::python::Array> {
  NB_TYPE_CASTER(fovea::python::Array, const_name("object"))

  bool from_python(handle capsule, std::uint32_t /*flags*/, cleanup_list* /*list*/) noexcept {
    const void* described = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (described == nullptr) {
      PyErr_Clear();
      return false;
    }
    value = *static_cast<const Value*>(described);
    return true;
  }
};

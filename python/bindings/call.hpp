// A `Call` of python/fovea/_call.py as the C++ API takes it.
#pragma once

#include <nanobind/nanobind.h>

#include "fovea/fovea.hpp"

namespace fovea::python {

struct Call {
  Inputs inputs{};
  Options options{};
};

/// Both map the public names of the arguments that were given to their values; a tensor is a DLPack
/// capsule. The views are valid while the tensors live. Throws for a recipe or method out of range.
Call to_call(const nanobind::dict& tensors, const nanobind::dict& options);

}  // namespace fovea::python

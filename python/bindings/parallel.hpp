// The bindings of fovea/parallel.hpp.
#pragma once

#include <nanobind/nanobind.h>

namespace fovea::python {

void bind_parallel(nanobind::module_& module);

}  // namespace fovea::python

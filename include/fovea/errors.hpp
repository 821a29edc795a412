// What fovea throws. Each message names the argument, the value received and what would work.
#pragma once

#include <stdexcept>

namespace fovea {

/// Base of every fovea error. Thrown as itself when the CUDA runtime reports a failure.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// An argument has a wrong shape, device or value.
struct ValueError : Error {
  using Error::Error;
};

/// A tensor has a wrong element type.
struct TypeError : Error {
  using Error::Error;
};

/// The request is valid, but this build or device has no kernel for it.
struct NotImplementedError : Error {
  using Error::Error;
};

}  // namespace fovea

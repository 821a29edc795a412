// Checks that a call is refused with the right exception and a message that names the fault.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "fovea/errors.hpp"

namespace fovea::test {

template <class Exception = ValueError>
testing::AssertionResult refused(std::string_view says, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (dynamic_cast<const Exception*>(&error) == nullptr) {
      return testing::AssertionFailure() << "another kind of error: " << error.what();
    }
    if (std::string_view(error.what()).find(says) == std::string_view::npos) {
      return testing::AssertionFailure() << "another message: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "it was accepted";
}

}  // namespace fovea::test

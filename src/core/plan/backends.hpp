// The table from a device and a requested backend to an engine.
#pragma once

#include "core/engine.hpp"

namespace fovea::detail {

/// Whether `backend` is meant for this kind of device.
constexpr bool runs_on(Backend backend, Device device) {
  return backend == Backend::kAuto ||
         (backend == Backend::kCpu) == (device.type == DeviceType::kCpu);
}

const Engine& engine_for(Backend backend, Device device);

}  // namespace fovea::detail

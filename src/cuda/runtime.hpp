// The few things that fovea asks of the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace fovea::cuda {

/// Throws Error, naming `action`, unless `status` is success.
void check(cudaError_t status, const char* action);

struct Gpu {
  std::string name;
  int major = 0, minor = 0;
  int multiprocessors = 0;
};

/// Throws ValueError if there is no such device.
const Gpu& gpu(int index);

/// Lets `kernel` take `bytes` of dynamic shared memory on the current device. `bytes` must be the
/// same in every call, since only a thread's first for each kernel and device reaches the driver.
void reserve_shared_memory(const void* kernel, int bytes);

/// Makes a device current for its own lifetime.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = 0;
  bool switched_ = false;
};

}  // namespace fovea::cuda

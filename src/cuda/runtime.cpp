#include "cuda/runtime.hpp"

#include <set>
#include <utility>
#include <vector>

#include "fovea/errors.hpp"

namespace fovea::cuda {
namespace {

std::vector<Gpu> find_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    throw NotImplementedError("this build of fovea needs an NVIDIA driver for CUDA " +
                              std::to_string(CUDART_VERSION / 1000) + ", and " +
                              (driver == 0
                                   ? "there is no driver"
                                   : "this one is for CUDA " + std::to_string(driver / 1000)) +
                              "; update the driver, or build fovea with an older toolkit");
  }
  check(status, "looking for GPUs");
  std::vector<Gpu> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
    gpus.push_back({.name = properties.name,
                    .major = properties.major,
                    .minor = properties.minor,
                    .multiprocessors = properties.multiProcessorCount});
  }
  return gpus;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for it.
  throw Error(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
}

const Gpu& gpu(int index) {
  static const std::vector<Gpu> gpus = find_gpus();
  if (index < 0 || index >= std::ssize(gpus)) {
    throw ValueError("the tensors are on cuda:" + std::to_string(index) +
                     ", but this machine has " + std::to_string(gpus.size()) + " GPUs");
  }
  return gpus[index];
}

void reserve_shared_memory(const void* kernel, int bytes) {
  thread_local std::set<std::pair<const void*, int>> reserved;
  int device = 0;
  check(cudaGetDevice(&device), "reading the current device");
  if (reserved.contains({kernel, device})) return;
  // cudaFuncSetAttribute would hold for the current context alone, and not after a device's reset.
  cudaKernel_t handle = nullptr;
  check(cudaGetKernel(&handle, kernel), "loading a kernel");
  check(cudaKernelSetAttributeForDevice(handle, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes,
                                        device),
        "reserving shared memory");
  reserved.emplace(kernel, device);
}

DeviceScope::DeviceScope(int index) {
  check(cudaGetDevice(&previous_), "reading the current device");
  switched_ = previous_ != index;
  // Even for the current device: on a new thread this binds the context that driver calls need.
  check(cudaSetDevice(index), "selecting the tensors' device");
}

DeviceScope::~DeviceScope() {
  if (switched_) cudaSetDevice(previous_);
}

}  // namespace fovea::cuda

// The CUDA backend of a build that has no GPU kernels.
#include <dlfcn.h>

#include <array>
#include <string>
#include <vector>

#include "core/check/messages.hpp"
#include "core/engine.hpp"

namespace fovea::cuda {
namespace {

/// Such as " (NVIDIA A100)". This build links no CUDA library, but a caller who has memory on a GPU
/// has loaded the driver.
std::string gpu_name(int index) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return "";
  const auto get = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
  const auto get_name =
      reinterpret_cast<int (*)(char*, int, int)>(dlsym(driver, "cuDeviceGetName"));
  int gpu = 0;
  std::array<char, 256> name{};
  const bool found = get != nullptr && get_name != nullptr && get(&gpu, index) == 0 &&
                     get_name(name.data(), name.size() - 1, gpu) == 0;
  dlclose(driver);
  return found ? detail::concat(" (", name.data(), ")") : "";
}

}  // namespace

const detail::Engine& engine(Device device, Backend /*backend*/) {
  detail::fail<NotImplementedError>(
      "the tensors are on ", device, gpu_name(device.index),
      " but this build has kernels for the CPU alone, and no GPU architecture; move them to the ",
      "CPU, or build again with the GPU's capability, such as: TORCH_CUDA_ARCH_LIST=9.0 ",
      "pip install --force-reinstall --no-deps .");
}

std::string toolkit_version() { return ""; }

std::vector<std::string> built_architectures() { return {}; }

}  // namespace fovea::cuda

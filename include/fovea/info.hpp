// What this build holds.
#pragma once

#include <string>
#include <vector>

namespace fovea {

struct BuildInfo {
  std::string version;
  std::string compiler;
  /// The toolkit that compiled the GPU kernels, such as "13.0"; empty in a CPU-only build.
  std::string cuda_version;
  /// Such as "sm_90a".
  std::vector<std::string> gpu_architectures;
  /// The CPU kernels that this processor can run, fastest first.
  std::vector<std::string> cpu_kernels;
  /// The one in use: the fastest, or the one that FOVEA_CPU_KERNEL names.
  std::string cpu_kernel;
};

BuildInfo build_info();

}  // namespace fovea

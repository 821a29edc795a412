// Which kernels serve which GPU: a pure function of its compute capability and of the build.
#pragma once

#include <span>
#include <vector>

#include "fovea/options.hpp"

namespace fovea::detail {

/// The architectures in a build, as numbers such as 89.
struct GpuBuild {
  std::span<const int> binaries;
  /// PTX, which the driver compiles for that GPU or any later one.
  std::span<const int> portable;
};

/// What mma.sync does with a number format.
enum class Products : std::uint8_t { kAbsent, kEmulated, kNative };

struct GpuSupport {
  /// What `Backend::kAuto` means.
  Backend backend;
  /// Of the sm80 family's code that the driver will load.
  Products int8, fp8;
};

/// Empty if the build has no code that runs on this GPU.
std::optional<GpuSupport> gpu_support(int capability, const GpuBuild& build);

/// Why a GPU, such as "cuda:0 (NVIDIA L4)", has no support, and what mends it.
std::string missing_gpu_message(const std::string& gpu, int capability, const GpuBuild& build);

/// Such as "sm_90a" and "compute_89".
std::vector<std::string> architecture_names(const GpuBuild& build);

}  // namespace fovea::detail

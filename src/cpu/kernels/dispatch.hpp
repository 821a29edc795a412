// Which kernels this processor can run, and which of them is used.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/kernel.hpp"

namespace fovea::cpu {

constexpr const char* kKernelVariable = "FOVEA_CPU_KERNEL";

struct NamedKernel {
  std::string name;
  const Kernel* kernel;
};

/// Fastest first; the last is the portable one.
const std::vector<NamedKernel>& runnable_kernels();

struct Selection {
  /// Into `runnable_kernels`.
  int index;
  bool forced;
};

/// Reads `kKernelVariable`. Throws ValueError if it names no kernel that can run here.
Selection select_kernel();

}  // namespace fovea::cpu

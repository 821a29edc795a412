// Which kernels this processor can run.
#pragma once

#include "cpu/kernels/kernel.hpp"

namespace fovea::cpu {

/// Names the kernel to use, in place of the fastest.
constexpr const char* kKernelVariable = "FOVEA_CPU_KERNEL";

struct NamedKernel {
  std::string name;
  const Kernel* kernel;
};

inline std::vector<NamedKernel> detect_kernels() {
  std::vector<NamedKernel> kernels;
#ifdef __x86_64__
  // These also check that the operating system saves the registers. All that has AVX2 has F16C.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) {
    kernels.push_back({"avx512_vnni", &kAvx512VnniKernel});
    if (__builtin_cpu_supports("avx512bf16")) {
      // AMD's bf16 product has twice the rate of its fp32 one; Intel's is no faster.
      const auto rank = __builtin_cpu_is("intel") ? kernels.end() : kernels.begin();
      kernels.insert(rank, {"avx512_bf16", &kAvx512Bf16Kernel});
    }
  }
  if (avx512) kernels.push_back({"avx512", &kAvx512Kernel});
  if (avx2) kernels.push_back({"avx2", &kAvx2Kernel});
#endif
  kernels.push_back({"portable", &kPortableKernel});
  return kernels;
}

/// Fastest first; the last is the portable one.
inline const std::vector<NamedKernel>& runnable_kernels() {
  static const std::vector<NamedKernel> kernels = detect_kernels();
  return kernels;
}

}  // namespace fovea::cpu

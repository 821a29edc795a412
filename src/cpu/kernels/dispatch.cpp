#include "cpu/kernels/dispatch.hpp"

#include <cstdlib>

#include "fovea/errors.hpp"

namespace fovea::cpu {
namespace {

std::vector<NamedKernel> detect_kernels() {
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

}  // namespace

const std::vector<NamedKernel>& runnable_kernels() {
  static const std::vector<NamedKernel> kernels = detect_kernels();
  return kernels;
}

Selection select_kernel() {
  const char* wanted = std::getenv(kKernelVariable);  // NOLINT(concurrency-mt-unsafe)
  if (wanted == nullptr || *wanted == '\0') return {.index = 0, .forced = false};
  std::string names;
  for (int index = 0; const NamedKernel& kernel : runnable_kernels()) {
    if (kernel.name == wanted) return {.index = index, .forced = true};
    names += (index++ == 0 ? "" : ", ") + kernel.name;
  }
  throw ValueError(
      std::string(kKernelVariable) + " is \"" + wanted +
      "\", which is no kernel that this processor can run; unset it or use one of: " + names);
}

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const NamedKernel& kernel : runnable_kernels()) names.push_back(kernel.name);
  return names;
}

std::string active_kernel() { return runnable_kernels()[select_kernel().index].name; }

}  // namespace fovea::cpu

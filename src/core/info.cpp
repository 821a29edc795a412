#include "fovea/info.hpp"

#include "core/engine.hpp"

namespace fovea {

BuildInfo build_info() {
  return {.version = FOVEA_VERSION,
          .compiler = FOVEA_COMPILER,
          .cuda_version = cuda::toolkit_version(),
          .gpu_architectures = cuda::built_architectures(),
          .cpu_kernels = cpu::available_kernels(),
          .cpu_kernel = cpu::active_kernel()};
}

}  // namespace fovea

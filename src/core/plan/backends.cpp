#include "core/plan/backends.hpp"

#include "core/check/messages.hpp"
#include "fovea/info.hpp"

namespace fovea {

const detail::Engine& detail::engine_for(Backend backend, Device device) {
  if (backend > Backend::kSm80) fail("backend is ", backend, "; expected auto, cpu, sm90 or sm80");
  if (!runs_on(backend, device)) {
    fail("backend is ", backend, " but the tensors are on ", device,
         "; use backend auto, or move the tensors");
  }
  return device.type == DeviceType::kCpu ? cpu::engine() : cuda::engine(device, backend);
}

BuildInfo build_info() {
  return {.version = FOVEA_VERSION,
          .compiler = FOVEA_COMPILER,
          .cuda_version = cuda::toolkit_version(),
          .gpu_architectures = cuda::built_architectures(),
          .cpu_kernels = cpu::available_kernels(),
          .cpu_kernel = cpu::active_kernel()};
}

}  // namespace fovea

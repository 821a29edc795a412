#include "core/plan/gpu_table.hpp"

#include <algorithm>

#include "core/check/messages.hpp"

namespace fovea::detail {
namespace {

constexpr int kOldest = 80;
constexpr int kGeForceAmpere = 86;
constexpr int kOrin = 87;
constexpr int kFirstWithFp8 = 89;
constexpr int kHopper = 90;
constexpr int kThorInCuda12 = 101;
constexpr int kWithoutInt8 = 103;
constexpr int kFirstGeForceBlackwell = 120;

/// The newest architecture of `list` that `runs`, or 0.
template <class Runs>
int newest(std::span<const int> list, Runs runs) {
  int found = 0;
  for (const int each : list) found = runs(each) ? std::max(found, each) : found;
  return found;
}

/// A binary runs on later GPUs of its major version, but that is not promised for a Jetson.
int loaded_architecture(int capability, const GpuBuild& build) {
  const auto is_jetson = [](int each) { return each == kOrin || each == kThorInCuda12; };
  const int binary = newest(build.binaries, [&](int each) {
    return each == capability || (each / 10 == capability / 10 && each < capability &&
                                  !is_jetson(each) && !is_jetson(capability));
  });
  return binary != 0 ? binary
                     : newest(build.portable, [&](int each) { return each <= capability; });
}

}  // namespace

std::optional<GpuSupport> gpu_support(int capability, const GpuBuild& build) {
  const int loaded = loaded_architecture(capability, build);
  if (loaded < kOldest) return std::nullopt;
  const bool hopper = capability == kHopper && std::ranges::count(build.binaries, kHopper) != 0;
  const bool emulates_fp8 = capability >= kHopper && capability < kFirstGeForceBlackwell;
  const Products fp8 = emulates_fp8 ? Products::kEmulated : Products::kNative;
  const bool desktop = capability == kGeForceAmpere || capability == kFirstWithFp8 ||
                       capability / 10 == kFirstGeForceBlackwell / 10;
  const Backend mma_sync = desktop ? Backend::kSm86 : Backend::kSm80;
  return GpuSupport{.backend = hopper ? Backend::kSm90 : mma_sync,
                    .int8 = capability == kWithoutInt8 ? Products::kEmulated : Products::kNative,
                    .fp8 = loaded < kFirstWithFp8 ? Products::kAbsent : fp8};
}

std::string missing_gpu_message(const std::string& gpu, int capability, const GpuBuild& build) {
  std::string names;
  for (const std::string& name : architecture_names(build)) {
    names += (names.empty() ? "" : ", ") + name;
  }
  const std::string fact =
      concat(gpu.c_str(), " is sm_", capability,
             ", and this build of fovea has no kernel for it, only ", names.c_str());
  if (capability < kOldest) return fact + "; fovea needs sm_80 or later, or CPU tensors";
  return concat(fact.c_str(),
                "; in fovea's source folder, run: TORCH_CUDA_ARCH_LIST=", capability / 10, ".",
                capability % 10, " pip install --force-reinstall --no-deps .");
}

std::vector<std::string> architecture_names(const GpuBuild& build) {
  std::vector<std::string> names;
  for (const int each : build.binaries)
    names.push_back(concat("sm_", each, each == kHopper ? "a" : ""));
  for (const int each : build.portable) names.push_back(concat("compute_", each));
  return names;
}

}  // namespace fovea::detail

// Every row of the table of GPUs, without the hardware.
#include "core/plan/gpu_table.hpp"

#include <gtest/gtest.h>

#include <array>
#include <vector>

namespace fovea::detail {
namespace {

constexpr auto kAbsent = Products::kAbsent;
constexpr auto kEmulated = Products::kEmulated;
constexpr auto kNative = Products::kNative;

struct Row {
  int capability;
  Backend backend;
  Products int8, fp8;
};

void expect(const Row& row, const std::vector<int>& binaries, const std::vector<int>& portable) {
  SCOPED_TRACE(row.capability);
  const GpuSupport none{Backend::kCpu, kAbsent, kAbsent};
  const GpuSupport got = gpu_support(row.capability, {binaries, portable}).value_or(none);
  EXPECT_EQ(got.backend, row.backend);
  EXPECT_EQ(got.int8, row.int8);
  EXPECT_EQ(got.fp8, row.fp8);
}

TEST(GpuTable, FullBuildServesEveryGpu) {
  constexpr auto kSm80 = Backend::kSm80;
  constexpr auto kSm86 = Backend::kSm86;
  for (const Row& row : std::vector<Row>{{80, kSm80, kNative, kAbsent},
                                         {86, kSm86, kNative, kAbsent},
                                         {87, kSm80, kNative, kAbsent},
                                         {89, kSm86, kNative, kNative},
                                         {90, Backend::kSm90, kNative, kEmulated},
                                         {100, kSm80, kNative, kEmulated},
                                         {101, kSm80, kNative, kEmulated},
                                         {103, kSm80, kEmulated, kEmulated},
                                         {110, kSm80, kNative, kEmulated},
                                         {120, kSm86, kNative, kNative},
                                         {121, kSm86, kNative, kNative},
                                         {130, kSm80, kNative, kNative}}) {
    expect(row, {80, 87, 89, 90, 100, 120}, {90});
  }
}

TEST(GpuTable, OlderCodeHasNoFp8) {
  expect({89, Backend::kSm86, kNative, kAbsent}, {80}, {80});
  expect({90, Backend::kSm80, kNative, kAbsent}, {}, {80});
  expect({120, Backend::kSm86, kNative, kAbsent}, {86}, {86});
  expect({90, Backend::kSm80, kNative, kEmulated}, {80, 89}, {89});
}

TEST(GpuTable, MissingArchitectureNamesBothAndTheCure) {
  const std::array binaries{80, 90};
  const std::array portable{90};
  const GpuBuild build{binaries, portable};
  for (const int capability : {75, 87}) EXPECT_FALSE(gpu_support(capability, build).has_value());
  const std::string message = missing_gpu_message("cuda:0 (Orin)", 87, build);
  for (const char* part :
       {"Orin", "sm_87", "sm_80, sm_90a, compute_90", "TORCH_CUDA_ARCH_LIST=8.7"}) {
    EXPECT_NE(message.find(part), std::string::npos) << message;
  }
  EXPECT_NE(missing_gpu_message("cuda:0", 75, build).find("sm_80 or later"), std::string::npos);
}

}  // namespace
}  // namespace fovea::detail

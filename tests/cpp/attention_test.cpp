// The whole call, through the public API.
#include <gtest/gtest.h>

#include <cstring>
#include <string>

#include "reference.hpp"

namespace fovea::test {
namespace {

using enum DType;

/// Runs each test in exact and in 8-bit attention, on sizes that are all different.
class Attention : public testing::TestWithParam<bool> {
 protected:
  static constexpr std::int64_t kBatch = 2, kQueries = 70, kKeys = 131, kHeads = 6, kDim = 40;

  Pool pool;
  Inputs inputs{.q = pool.normal(kBFloat16, {kBatch, kQueries, kHeads, kDim}),
                .k = pool.normal(kBFloat16, {kBatch, kKeys, 3, kDim}),
                .v = pool.normal(kBFloat16, {kBatch, kKeys, 3, kDim})};
  Options options{.quant = GetParam() ? std::optional(Sage{}) : std::nullopt};
  Bounds bounds = GetParam() ? k8BitBounds : kExactBounds;
};

INSTANTIATE_TEST_SUITE_P(, Attention, testing::Bool(),
                         [](const auto& mode) { return mode.param ? "8Bit" : "Exact"; });

TEST_P(Attention, TakesBothLayouts) {
  EXPECT_TRUE(call_matches(inputs, options));
  options.layout = Layout::kHND;
  EXPECT_TRUE(
      call_matches({swap_layout(inputs.q), swap_layout(inputs.k), swap_layout(inputs.v)}, options));
}

TEST_P(Attention, TakesAnyScaleAndCausalLengths) {
  inputs.kv_lengths = slice(pool.lengths({7, 100, 33}), 0, 1, 3);
  options.causal = true;
  for (const double scale : {0.05, 0.0, -0.1}) {
    options.scale = scale;
    EXPECT_TRUE(call_matches(inputs, options)) << scale;
  }
}

TEST_P(Attention, BroadcastsMasksOfEveryRank) {
  const Index scores{kBatch, kHeads, kQueries, kKeys};
  for (const DType dtype : {kBool, kFloat16}) {
    for (int rank = 0; rank <= 4; ++rank) {
      for (unsigned full = 0; full < 1U << static_cast<unsigned>(rank); ++full) {
        Tensor mask = dtype == kBool ? pool.mask({kBatch, kHeads, kQueries, kKeys})
                                     : pool.normal(dtype, {kBatch, kHeads, kQueries, kKeys});
        for (int axis = 0; axis < rank; ++axis) {
          const bool is_full = (full >> static_cast<unsigned>(axis) & 1U) != 0;
          mask.shape[axis] = is_full ? scores[axis + 4 - rank] : 1;
          mask.strides[axis] = mask.strides[axis + 4 - rank];
        }
        mask.rank = rank;
        inputs.mask = mask;
        EXPECT_TRUE(call_matches(inputs, options)) << "rank " << rank << ", axes " << full;
      }
    }
  }
}

TEST_P(Attention, FoldsAnExpandedKeyMask) {
  Tensor mask = pool.mask({kBatch, 1, 1, kKeys});
  inputs.mask = mask;
  const Outputs compact = pool.run(inputs, options);
  mask.shape = {kBatch, kHeads, kQueries, kKeys};
  mask.strides[1] = mask.strides[2] = 0;
  inputs.mask = mask;
  EXPECT_NE(plan(inputs, options).reason().find("folded"), std::string::npos);
  EXPECT_EQ(values(pool.run(inputs, options).out), values(compact.out));
}

TEST_P(Attention, SaysWhenValuesAreNotSmoothed) {
  const auto says_so = [&] {
    return plan(inputs, options).reason().find("not smoothed") != std::string::npos;
  };
  options.causal = true;
  EXPECT_FALSE(says_so());
  inputs.mask = pool.mask({kQueries, kKeys});
  EXPECT_EQ(says_so(), GetParam());
}

TEST_P(Attention, TakesNegativeAndZeroStrides) {
  for (const int axis : {1, 3}) {
    inputs.k.data = slice(inputs.k, axis, inputs.k.shape[axis] - 1, inputs.k.shape[axis]).data;
    inputs.k.strides[axis] *= -1;
    inputs.v.strides[axis - 1] = 0;
    EXPECT_TRUE(call_matches(inputs, options)) << axis;
  }
}

TEST_P(Attention, WritesBesideItsInputsInOneBuffer) {
  const Tensor fused = pool.normal(kFloat16, {kBatch, kQueries, 8, kDim});
  inputs = {slice(fused, 2, 0, 2), slice(fused, 2, 2, 4), slice(fused, 2, 6, 8)};
  const Reference wanted = reference(inputs, options);
  const Outputs outputs{.out = slice(fused, 2, 4, 6)};
  const Plan planned = plan(inputs, options);
  attention(planned, inputs, outputs, pool.buffer(planned.workspace_bytes()));
  EXPECT_TRUE(matches(outputs, wanted, bounds));
  EXPECT_EQ(reference(inputs, options).out, wanted.out) << "an input changed";
}

TEST_P(Attention, StaysInsideItsWorkspace) {
  inputs.mask = pool.mask({kKeys});
  inputs.kv_lengths = pool.lengths({131, 64});
  const Plan planned = plan(inputs, options);
  const std::size_t needed = planned.workspace_bytes();
  const Buffer memory = pool.buffer(needed + 4096);
  const Outputs outputs = pool.outputs(inputs.q, kFloat32);
  attention(planned, inputs, outputs, {memory.data, needed});
  EXPECT_TRUE(matches(outputs, reference(inputs, options), bounds));
  EXPECT_EQ(std::memcmp(static_cast<char*>(memory.data) + needed, pool.buffer(4096).data, 4096), 0);
}

TEST_P(Attention, PlansWithoutAddressesAndRunsManyTimes) {
  Inputs described = inputs;
  described.q.data = described.k.data = described.v.data = nullptr;
  const Plan planned = plan(described, options);
  EXPECT_EQ(planned.backend(), Backend::kCpu);
  const Buffer workspace = pool.buffer(planned.workspace_bytes());
  const Outputs outputs = pool.outputs(inputs.q, kBFloat16);
  for (int run = 0; run < 2; ++run) {
    attention(planned, inputs, outputs, workspace);
    EXPECT_EQ(values(outputs.out), values(pool.run(inputs, options).out));
    std::swap(inputs.k, inputs.v);
  }
}

TEST_P(Attention, GivesZerosWithoutKeys) {
  inputs.k = inputs.v = Tensor::contiguous(nullptr, kBFloat16, {kBatch, 0, 3, kDim});
  EXPECT_TRUE(call_matches(inputs, options));
  inputs.mask = Tensor::contiguous(nullptr, kBool, {kQueries, 0});
  EXPECT_TRUE(call_matches(inputs, options));
}

TEST_P(Attention, DoesNothingForAnEmptyOutput) {
  for (const int axis : {0, 1, 2}) {
    Tensor empty = Tensor::contiguous(nullptr, kBFloat16, {2, 3, 4, kDim});
    empty.shape[axis] = 0;
    const Plan planned = plan({empty, empty, empty}, options);
    EXPECT_EQ(planned.workspace_bytes(), 0);
    EXPECT_NO_THROW(attention(planned, {empty, empty, empty}, {.out = empty}, {}));
  }
}

TEST(Recipes, DefaultToTheLargestKeyBlock) {
  EXPECT_EQ(resolve({}).k_block, 16);
  EXPECT_EQ(resolve({.qk = QkFormat::kFp8}).k_block, 4);
  EXPECT_EQ(resolve({.k_block = 1}).k_block, 1);
}

TEST(BuildInfo, DescribesTheBuild) {
  const BuildInfo info = build_info();
  EXPECT_EQ(std::ranges::count(info.version, '.'), 2);
  EXPECT_FALSE(info.compiler.empty());
  EXPECT_EQ(std::ranges::count(info.cpu_kernels, info.cpu_kernel), 1);
  EXPECT_EQ(info.cuda_version.empty(), info.gpu_architectures.empty());
}

TEST(TestArrays, RoundAsTheFormatsDefine) {
  const auto half = Float16Format::of(kFloat16);
  const auto brain = Float16Format::of(kBFloat16);
  EXPECT_EQ(half.encode(65504), 0x7bff);
  EXPECT_EQ(half.encode(65520), 0x7c00);
  EXPECT_EQ(half.encode(-0x1p-24), 0x8001);
  EXPECT_EQ(brain.encode(1 + 0x1p-8), 0x3f80);
  EXPECT_EQ(brain.encode(1 + 0x3p-8), 0x3f82);
  for (const Float16Format format : {half, brain}) {
    for (int bits = 0; bits <= format.infinity(); ++bits) {
      ASSERT_EQ(format.encode(format.decode(static_cast<std::uint16_t>(bits))), bits);
    }
  }
  EXPECT_EQ(E4M3Format::decode(0x7e), 448);
  EXPECT_EQ(E4M3Format::decode(0x81), -0x1p-9);
  EXPECT_EQ(E4M3Format::encode(1e9), 0x7e);
  for (int code = 0; code < 0xff; ++code) {
    ASSERT_EQ(E4M3Format::encode(E4M3Format::decode(static_cast<std::uint8_t>(code))), code);
  }
}

}  // namespace
}  // namespace fovea::test

// What the whole call refuses, and how it says so.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "arrays.hpp"
#include "core/check/memory.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using enum DType;

constexpr Device kGpu{DeviceType::kCuda, 0};
constexpr std::int64_t kHuge = std::int64_t{1} << 62;

struct Call {
  Inputs in;
  Options options;
  Outputs out;
  Buffer workspace;

  template <class Change>
  void each_input(Change change) {
    for (Tensor* tensor : {&in.q, &in.k, &in.v}) change(*tensor);
  }
};

class Refusals : public testing::Test {
 protected:
  using Change = std::function<void(Call&)>;

  /// Changes a good call before it is planned.
  template <class Exception = ValueError>
  void in_plan(const char* says, const Change& change) {
    Call call = good;
    change(call);
    EXPECT_TRUE(refused<Exception>(says, [&] { plan(call.in, call.options); })) << says;
  }

  /// Changes a good call after it was planned.
  template <class Exception = ValueError>
  void in_run(const char* says, const Change& change) {
    Call call = good;
    const Plan planned = plan(call.in, call.options);
    call.workspace = pool.buffer(planned.workspace_bytes());
    attention(planned, call.in, call.out, call.workspace);
    change(call);
    EXPECT_TRUE(refused<Exception>(says, [&] {
      attention(planned, call.in, call.out, call.workspace);
    })) << says;
  }

  void with_mask(const char* says, std::initializer_list<std::int64_t> shape) {
    in_plan(says, [&](Call& c) { c.in.mask = pool.mask(shape); });
  }

  Pool pool;
  Tensor q = pool.normal(kBFloat16, {2, 5, 4, 16});
  Call good{.in = {q, pool.normal(kBFloat16, {2, 7, 2, 16}), pool.normal(kBFloat16, {2, 7, 2, 16})},
            .options = {},
            .out = pool.outputs(q, kBFloat16),
            .workspace = {}};
};

TEST_F(Refusals, Shapes) {
  in_plan("q has shape [2, 5, 4]; layout NHD", [](Call& c) { c.in.q.rank = 3; });
  in_plan("k has 9 dimensions", [](Call& c) { c.in.k.rank = 9; });
  in_plan("v has -1 dimensions", [](Call& c) { c.in.v.rank = -1; });
  in_plan("q has shape [2, -5, 4, 16]", [](Call& c) { c.in.q.shape[1] = -5; });
  in_plan("q has batch size 1 but k has 2", [](Call& c) { c.in.q.shape[0] = 1; });
  in_plan("v has shape [2, 6, 2, 16] but k", [](Call& c) { c.in.v.shape[1] = 6; });
  in_plan("q has 3 heads and k has 2", [](Call& c) { c.in.q.shape[2] = 3; });
  in_plan("q has 4 heads and k has 0", [](Call& c) { c.in.k.shape[2] = c.in.v.shape[2] = 0; });
  in_plan("q has head size 8 but k has 16", [](Call& c) { c.in.q.shape[3] = 8; });
  in_plan("q has head size 0", [](Call& c) { c.each_input([](Tensor& t) { t.shape[3] = 0; }); });
  in_plan<NotImplementedError>("v has head size 8", [](Call& c) { c.in.v.shape[3] = 8; });
}

TEST_F(Refusals, Limits) {
  in_plan<NotImplementedError>("head size 513", [](Call& c) { c.in.q.shape[3] = 513; });
  in_plan<NotImplementedError>("quant is given with head size 257", [](Call& c) {
    c.each_input([](Tensor& t) { t.shape[3] = 257; });
    c.options.quant = Sage{};
  });
  in_plan("q has 1073741825 tokens", [](Call& c) { c.in.q.shape[1] = (1 << 30) + 1; });
  in_plan("split the batch", [](Call& c) {
    c.in.q.shape = {kHuge, 5, kHuge, 16};
    c.in.q.strides = {};
  });
  in_plan("split the batch", [](Call& c) { c.in.q.shape = {0, 5, kHuge, 16}; });
  for (const std::int64_t stride : {kHuge, -kHuge, std::numeric_limits<std::int64_t>::min()}) {
    for (const int axis : {0, 1}) {
      in_plan("at most 2^58 elements", [&](Call& c) { c.in.k.strides[axis] = stride; });
    }
  }
  EXPECT_TRUE(refused("at most 4", [] { Tensor::contiguous(nullptr, kBool, {1, 1, 1, 1, 1}); }));
  EXPECT_TRUE(refused("2^63", [] { Tensor::contiguous(nullptr, kBool, {kHuge, 2}); }));
}

TEST_F(Refusals, Types) {
  in_plan<TypeError>("q has dtype int32", [](Call& c) { c.in.q.dtype = kInt32; });
  in_plan<TypeError>("q has dtype float16 but k", [](Call& c) { c.in.q.dtype = kFloat16; });
  in_plan<TypeError>("v has dtype float32 but k", [](Call& c) { c.in.v.dtype = kFloat32; });
  in_plan<TypeError>("q has dtype float32 on cuda:0", [](Call& c) {
    c.in.q.dtype = kFloat32;
    c.in.q.device = kGpu;
  });
  in_plan<TypeError>("mask has dtype int32", [&](Call& c) { c.in.mask = pool.lengths({1}); });
  in_plan<TypeError>("kv_lengths has dtype bool",
                     [&](Call& c) { c.in.kv_lengths = pool.mask({2}); });
}

TEST_F(Refusals, MasksAndLengths) {
  with_mask("mask has shape [5]; it must broadcast to", {5});
  with_mask("mask has shape [2, 7]", {2, 7});
  with_mask("mask has shape [2, 5, 7]", {2, 5, 7});
  with_mask("mask has shape [3, 1, 1, 7]", {3, 1, 1, 7});
  with_mask("mask has shape [0]", {0});
  in_plan("kv_lengths has shape [1]", [&](Call& c) { c.in.kv_lengths = pool.lengths({1}); });
}

TEST_F(Refusals, DevicesAndBackends) {
  in_plan("v is on cuda:0 but q is on cpu", [](Call& c) { c.in.v.device = kGpu; });
  in_plan("q is on device cuda:-1", [](Call& c) { c.in.q.device = {DeviceType::kCuda, -1}; });
  in_plan("backend is sm90 but the tensors are on cpu",
          [](Call& c) { c.options.backend = Backend::kSm90; });
  in_plan("backend is cpu but the tensors are on cuda:0", [](Call& c) {
    c.each_input([](Tensor& t) { t.device = kGpu; });
    c.options.backend = Backend::kCpu;
  });
  in_plan("backend is sm80 but the tensors are on cpu",
          [](Call& c) { c.options.backend = Backend::kSm80; });
}

TEST_F(Refusals, AGpuInABuildWithoutKernels) {
  if (!build_info().gpu_architectures.empty()) GTEST_SKIP() << "this build has GPU kernels";
  in_plan<NotImplementedError>("kernels for the CPU alone",
                               [](Call& c) { c.each_input([](Tensor& t) { t.device = kGpu; }); });
}

TEST_F(Refusals, ScalesAndRecipes) {
  for (const double scale : {kNan, kInf, -1e39}) {
    in_plan("scale is", [&](Call& c) { c.options.scale = scale; });
  }
  const auto with = [&](const char* says, Sage recipe) {
    in_plan(says, [&](Call& c) { c.options.quant = recipe; });
  };
  with("q_block is 2", {.q_block = 2});
  with("v_block is 0", {.v_block = 0});
  with("k_block is 260", {.k_block = 260});
  with("k_block is 16; with qk fp8", {.qk = QkFormat::kFp8, .k_block = 16});
}

TEST_F(Refusals, TensorsThatDifferFromThePlan) {
  good.in.mask = pool.mask({7});
  in_run("q has shape [2, 4, 4, 16] but the plan", [](Call& c) { c.in.q.shape[1] = 4; });
  in_run("k has strides [0, 32, 16, 1] but the plan", [](Call& c) { c.in.k.strides[0] = 0; });
  in_run("v has device cuda:0 but the plan", [](Call& c) { c.in.v.device = kGpu; });
  in_run<TypeError>("k has dtype float16 but the plan", [](Call& c) { c.in.k.dtype = kFloat16; });
  in_run("mask is missing", [](Call& c) { c.in.mask.reset(); });
  in_run("kv_lengths is given", [&](Call& c) { c.in.kv_lengths = pool.lengths({1, 2}); });
}

TEST_F(Refusals, OutputsThatDoNotFit) {
  in_run("out has shape [2, 4, 5, 16]", [](Call& c) { c.out.out = swap_layout(c.out.out); });
  in_run("out is on cuda:0", [](Call& c) { c.out.out.device = kGpu; });
  in_run<TypeError>("out has dtype float16", [](Call& c) { c.out.out.dtype = kFloat16; });
  in_run("lse has shape [2, 5, 4]", [&](Call& c) { c.out.lse = pool.tensor(kFloat32, {2, 5, 4}); });
  in_run<TypeError>("lse has dtype float16",
                    [&](Call& c) { c.out.lse = pool.tensor(kFloat16, {2, 4, 5}); });
}

TEST_F(Refusals, Addresses) {
  const auto shifted = [](void* data, int bytes) { return static_cast<char*>(data) + bytes; };
  in_run("k has a null address", [](Call& c) { c.in.k.data = nullptr; });
  in_run("out has a null address", [](Call& c) { c.out.out.data = nullptr; });
  in_run("workspace has a null address", [](Call& c) { c.workspace.data = nullptr; });
  in_run("aligned to 2 bytes", [&](Call& c) { c.in.q.data = shifted(c.in.q.data, 1); });
  in_run("aligned to 64 bytes", [&](Call& c) { c.workspace.data = shifted(c.workspace.data, 32); });
  in_run("bytes; it needs", [](Call& c) { --c.workspace.bytes; });
}

TEST_F(Refusals, Overlaps) {
  in_run("may overlap itself", [](Call& c) { c.out.out.strides[0] = 0; });
  in_run("may overlap itself", [](Call& c) { c.out.out.strides[2] = 15; });
  in_run("out overlaps q", [](Call& c) { c.out.out = c.in.q; });
  in_run("out overlaps v", [](Call& c) { c.in.v.data = address(c.out.out, {0, 1, 0, 0}); });
  in_run("out overlaps lse",
         [](Call& c) { c.out.lse = Tensor::contiguous(c.out.out.data, kFloat32, {2, 4, 5}); });
  in_run("workspace overlaps k", [](Call& c) { c.in.k.data = c.workspace.data; });
}

TEST(Overlap, IsNeverMissedAmongRandomViews) {
  Pool pool;
  std::mt19937 random(0);
  const auto draw = [&](int low, int high) {
    return std::uniform_int_distribution<std::int64_t>(low, high)(random);
  };
  auto* middle = static_cast<float*>(pool.buffer(4096).data) + 512;
  const auto random_view = [&](DType dtype) {
    return Tensor{.data = middle + draw(-8, 8),
                  .dtype = dtype,
                  .rank = 3,
                  .shape = {draw(1, 3), draw(1, 3), draw(1, 3)},
                  .strides = {12 * draw(-3, 3), 2 * draw(-6, 6), draw(-2, 2)}};
  };
  const auto bytes_of = [](const Tensor& tensor) {
    std::multiset<std::byte*> bytes;
    for_each_index(tensor, [&](const Index& index) {
      for (int i = 0; i < size_of(tensor.dtype); ++i) bytes.insert(address(tensor, index) + i);
    });
    return bytes;
  };

  int interleaved = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const Tensor out = random_view(kFloat32);
    const Tensor in = random_view(trial % 2 == 0 ? kFloat32 : kFloat16);
    try {
      detail::MemoryCheck memory;
      memory.writes({"out"}, out);
      memory.reads({"in"}, in);
    } catch (const ValueError&) {
      continue;
    }
    const std::multiset written = bytes_of(out), read = bytes_of(in);
    for (std::byte* byte : written) ASSERT_EQ(written.count(byte) + read.count(byte), 1) << trial;
    if (*written.begin() < *read.rbegin() && *read.begin() < *written.rbegin()) ++interleaved;
  }
  EXPECT_GT(interleaved, 100) << "too few hard cases were accepted for this test to mean much";
}

}  // namespace
}  // namespace fovea::test

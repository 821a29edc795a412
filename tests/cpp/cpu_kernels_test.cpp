// Every CPU kernel against float64, over ragged shapes, options and hard values.
#include <gtest/gtest.h>
#include <omp.h>

#include <cstdlib>
#include <numbers>
#include <string>
#include <vector>

#include "cpu/kernels/dispatch.hpp"
#include "cpu_emulated.hpp"
#include "reference.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp32 = DType::kFloat32;

/// Sets FOVEA_CPU_KERNEL while it lives.
class ForcedKernel {
 public:
  explicit ForcedKernel(const std::string& name) {
    if (const char* old = std::getenv(cpu::kKernelVariable)) saved_ = old;
    setenv(cpu::kKernelVariable, name.c_str(), 1);
  }
  ~ForcedKernel() { setenv(cpu::kKernelVariable, saved_.c_str(), 1); }
  ForcedKernel(const ForcedKernel&) = delete;
  ForcedKernel& operator=(const ForcedKernel&) = delete;

 private:
  std::string saved_;
};

struct Mode {
  const char* name;
  DType dtype;
  std::optional<Sage> quant;
  /// For fp32 outputs, which hide no error behind their own rounding.
  Bounds bounds;
};

constexpr Bounds kFloatBounds{.overall = 2e-6, .row = 2e-5, .lse = 2e-5};
constexpr Bounds kInt8Bounds{.overall = 0.025, .row = 0.1, .lse = 0.1};
constexpr std::array<Mode, 7> kModes{{
    {"fp32", kFp32, {}, kFloatBounds},
    {"fp16", DType::kFloat16, {}, kFloatBounds},
    {"bf16", kBf16, {}, {.overall = 0.002, .row = 0.005, .lse = 2e-5}},
    {"int8", kBf16, Sage{}, kInt8Bounds},
    {"int8, plain", DType::kFloat16, Sage{.k_block = 1, .smooth = false, .rotate = false},
     kInt8Bounds},
    {"int8, fp8 values", kBf16, Sage{.pv = PvFormat::kFp8}, k8BitBounds},
    {"fp8", kFp32, Sage{.qk = QkFormat::kFp8}, {.overall = 0.055, .row = 0.2, .lse = 0.25}},
}};

class CpuKernel : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (emulated()) return;
    if (std::ranges::count(cpu::available_kernels(), GetParam()) == 0) {
      GTEST_SKIP() << "this processor cannot run " << GetParam();
    }
    forced_.emplace(GetParam());
  }

  static bool emulated() { return GetParam() == "emulated_bf16"; }

  /// Runs `body(options)` in each mode, which `inputs` and `check` follow.
  template <class Body>
  void in_every_mode(Body body) {
    for (const Mode& mode : kModes) {
      SCOPED_TRACE(mode.name);
      mode_ = mode;
      body(Options{.quant = mode.quant});
    }
  }

  /// Two batch entries, with two query heads on one key head.
  Inputs inputs(std::int64_t queries, std::int64_t keys, std::int64_t dim, double deviation = 1) {
    return {.q = pool_.normal(mode_.dtype, {2, queries, 2, dim}, 0, deviation),
            .k = pool_.normal(mode_.dtype, {2, keys, 1, dim}, 0, deviation),
            .v = pool_.normal(mode_.dtype, {2, keys, 1, dim})};
  }

  Outputs run(const Inputs& in, const Options& options) {
    const Plan planned = plan(in, options);
    const Outputs out = pool_.outputs(in.q, kFp32);
    const Buffer workspace = pool_.buffer(planned.workspace_bytes());
    if (emulated()) {
      emulated_attention(planned, in, out, workspace);
    } else {
      EXPECT_TRUE(planned.kernel().starts_with(GetParam())) << planned.kernel();
      attention(planned, in, out, workspace);
    }
    return out;
  }

  testing::AssertionResult check(const Inputs& in, const Options& options) {
    return matches(run(in, options), reference(in, options), mode_.bounds);
  }

  Pool pool_;
  Mode mode_ = kModes[0];

 private:
  std::optional<ForcedKernel> forced_;
};

TEST_P(CpuKernel, MatchesOnRaggedLengths) {
  in_every_mode([&](Options options) {
    for (const auto& [queries, keys] : {std::pair{1, 1},
                                        {3, 0},
                                        {9, 257},
                                        {17, 63},
                                        {41, 16},
                                        {63, 65},
                                        {64, 128},
                                        {129, 49},
                                        {150, 170}}) {
      const Inputs in = inputs(queries, keys, 32);
      for (const bool causal : {false, true}) {
        options.causal = causal;
        EXPECT_TRUE(check(in, options)) << queries << " by " << keys << ", causal " << causal;
      }
    }
  });
}

TEST_P(CpuKernel, MatchesAtEveryKindOfHeadSize) {
  in_every_mode([&](const Options& options) {
    for (const int dim : {1, 2, 3, 7, 17, 40, 72, 128, 160, 255, 256, 257, 512}) {
      if (options.quant && dim > 256) continue;
      const Inputs in = inputs(19, 70, dim);
      // A row of few channels can cancel to nearly nothing, where a relative error says little.
      fill(in.v, [&](const Index& i) { return load(in.v, i) + (dim < 16 ? 3 : 0); });
      EXPECT_TRUE(check(in, options)) << "head size " << dim;
    }
  });
}

TEST_P(CpuKernel, KeepsToAWindow) {
  in_every_mode([&](Options options) {
    Inputs in = inputs(140, 270, 16);
    in.kv_lengths = pool_.lengths({270, 100});
    for (const Window window : {Window{0, 0}, {63, -1}, {-1, 17}, {65, 64}}) {
      options.window = window;
      EXPECT_TRUE(check(in, options)) << window.left << ", " << window.right;
    }
  });
}

TEST_P(CpuKernel, CapsScoresBeforeTheMask) {
  in_every_mode([&](Options options) {
    Inputs in = inputs(20, 70, 32);
    in.mask = pool_.normal(kFp32, {20, 70});
    for (const double softcap : {1e-30, 0.5, 4.0, 50.0, 1e30}) {
      options.softcap = softcap;
      EXPECT_TRUE(check(in, options)) << softcap;
    }
  });
}

TEST_P(CpuKernel, GivesSinksTheirShare) {
  in_every_mode([&](Options options) {
    Inputs in = inputs(70, 65, 32);
    // Smoothing takes this offset out of V, and the sink must not get a share of it.
    in.v = pool_.normal(mode_.dtype, {2, 65, 1, 32}, 3);
    options.causal = true;
    for (const double sink : {-kInf, -30.0, 2.0, 15.0}) {
      in.sinks =
          fill(pool_.tensor(kFp32, {2}), [&](const Index& i) { return i[0] == 0 ? 0 : sink; });
      EXPECT_TRUE(check(in, options)) << sink;
    }
  });
}

TEST_P(CpuKernel, ReadsStridedChannels) {
  in_every_mode([&](const Options& options) {
    Inputs in = inputs(20, 70, 72);
    for (Tensor* tensor : {&in.q, &in.k, &in.v}) {
      tensor->shape[3] = 24;
      tensor->strides[3] = 3;
    }
    EXPECT_TRUE(check(in, options));
  });
}

TEST_P(CpuKernel, TakesZeroAndNegativeScales) {
  in_every_mode([&](Options options) {
    Inputs in = inputs(20, 70, 32);
    in.mask = pool_.mask({2, 1, 1, 70});
    for (const double scale : {0.0, -0.15}) {
      options.scale = scale;
      EXPECT_TRUE(check(in, options)) << scale;
    }
  });
}

TEST_P(CpuKernel, CombinesMasksLengthsAndCausality) {
  in_every_mode([&](Options options) {
    Inputs in = inputs(140, 200, 32);
    in.kv_lengths = pool_.lengths({150, 33});
    const Tensor with_holes = fill(pool_.tensor(kFp32, {140, 200}), [](const Index& i) {
      return i[0] == 5 || i[0] >= 128 || i[1] / 64 == 1 ? -kInf : 0;
    });
    for (const Tensor& mask :
         {pool_.mask({2, 1, 1, 200}), pool_.normal(kBf16, {200}), pool_.mask({2, 2, 140, 200}),
          pool_.mask({140, 1}), pool_.normal(DType::kFloat16, {2, 1, 200}), with_holes}) {
      in.mask = mask;
      options.causal = !options.causal;
      EXPECT_TRUE(check(in, options)) << "mask of rank " << mask.rank;
    }
  });
}

TEST_P(CpuKernel, NeverReadsDroppedKeys) {
  in_every_mode([&](const Options& options) {
    Inputs in = inputs(20, 200, 32);
    in.kv_lengths = pool_.lengths({190, 190});
    const auto kept = [](std::int64_t key) { return key >= 70 && key % 3 != 0; };
    in.mask =
        fill(pool_.tensor(kFp32, {200}), [&](const Index& i) { return kept(i[0]) ? 0 : -kInf; });
    const Outputs clean = run(in, options);
    for (const Tensor& tensor : {in.k, in.v}) {
      fill(tensor,
           [&](const Index& i) { return kept(i[1]) && i[1] < 190 ? load(tensor, i) : kNan; });
    }
    EXPECT_EQ(values(run(in, options).out), values(clean.out));
  });
}

TEST_P(CpuKernel, KeepsPaddingOutOfScales) {
  in_every_mode([&](const Options& options) {
    Inputs in = inputs(20, 100, 32);
    in.mask = fill(pool_.tensor(kFp32, {100}), [](const Index& i) { return i[0] < 37 ? 0 : -1e4; });
    for (const Tensor& tensor : {in.k, in.v}) {
      fill(slice(tensor, 1, 37, 100), [](const Index&) { return 300; });
    }
    EXPECT_TRUE(check(in, options));
  });
}

TEST_P(CpuKernel, ShowsValuesThatAreNotFinite) {
  in_every_mode([&](const Options& options) {
    for (const double bad : {kNan, kInf, -kInf}) {
      for (Tensor Inputs::* member : {&Inputs::q, &Inputs::k, &Inputs::v}) {
        const Inputs in = inputs(1, 70, 32);
        store(in.*member, {1, member == &Inputs::q ? 0 : 66, 0, 5}, bad);
        const Tensor out = run(in, options).out;
        EXPECT_TRUE(std::isnan(load(out, {1, 0, 0, 5}))) << bad;
        EXPECT_TRUE(std::isfinite(load(out, {0, 0, 0, 5}))) << bad;
      }
    }
  });
}

TEST_P(CpuKernel, ShowsNanInAMask) {
  in_every_mode([&](const Options& options) {
    for (const std::int64_t rows : {1, 3}) {
      Inputs in = inputs(3, 70, 32);
      // New memory is a NaN with every bit set, which rounding could carry into a number.
      in.mask = pool_.tensor(kFp32, {rows, 70});
      fill(slice(*in.mask, 1, 1, 70), [](const Index&) { return 0; });
      const Outputs got = run(in, options);
      EXPECT_TRUE(all_nan(got.out) && all_nan(*got.lse));
    }
  });
}

TEST_P(CpuKernel, GivesNanForALengthOutOfRange) {
  in_every_mode([&](const Options& options) {
    for (const int length : {-1, 71, std::numeric_limits<int>::min(), 1 << 30}) {
      Inputs in = inputs(3, 70, 32);
      in.kv_lengths = pool_.lengths({70, length});
      const Outputs got = run(in, options);
      EXPECT_TRUE(all_nan(slice(got.out, 0, 1, 2)) && all_nan(slice(*got.lse, 0, 1, 2)));
      EXPECT_TRUE(std::isfinite(load(got.out, {})));
    }
  });
}

TEST_P(CpuKernel, KeepsHugeScoresWithinTheValues) {
  in_every_mode([&](const Options& options) {
    const Inputs in = inputs(20, 150, 64, 5000);
    const auto [least, most] = std::ranges::minmax(values(in.v));
    for (const double x : values(run(in, options).out)) ASSERT_TRUE(x >= least && x <= most) << x;
  });
}

// With every channel at its limit, a pair of unsigned-by-signed products would pass 16 bits.
TEST_P(CpuKernel, Int8ProductsDoNotSaturate) {
  const Inputs in = inputs(4, 4, 128);
  for (const Tensor& tensor : {in.q, in.k}) {
    fill(tensor, [](const Index& i) { return i[1] % 2 == 0 ? 1 : -1; });
  }
  const Options options{.quant = Sage{.smooth = false, .rotate = false}};
  EXPECT_TRUE(matches(run(in, options), reference(in, options), kInt8Bounds));
}

// Scores of 0 and -1/2 in log2 units weigh 224 and 158.4, and E4M3 rounds the latter to 160.
TEST_P(CpuKernel, RoundsWeightsToFp8) {
  Inputs in = inputs(1, 2, 1, 1e-30);
  fill(in.v, [](const Index& i) { return i[1] ? 1 : -1; });
  in.mask = fill(pool_.tensor(kFp32, {2}),
                 [](const Index& i) { return i[0] ? -std::numbers::ln2 / 2 : 0; });
  const Outputs result = run(in, {.quant = Sage{.pv = PvFormat::kFp8}});
  if (!result.lse) FAIL();
  EXPECT_NEAR(load(result.out, {}), (160.0 - 224) / (160 + 224), 1e-6);
  EXPECT_NEAR(load(*result.lse, {}), std::log(1 + 160.0 / 224), 1e-6);
}

TEST_P(CpuKernel, GivesEqualBitsOnAnyNumberOfThreads) {
  const int usual = omp_get_max_threads();
  in_every_mode([&](const Options& options) {
    const Inputs in = inputs(140, 300, 64);
    omp_set_num_threads(1);
    const Outputs alone = run(in, options);
    omp_set_num_threads(3);
    const Outputs shared = run(in, options);
    EXPECT_EQ(values(alone.out), values(shared.out));
    EXPECT_EQ(values(*alone.lse), values(*shared.lse));
  });
  omp_set_num_threads(usual);
}

TEST_P(CpuKernel, RestoresTheFloatingPointMode) {
  run(inputs(1, 1, 4), {});
  const volatile float least_normal = std::numeric_limits<float>::min();
  EXPECT_GT(least_normal / 2, 0);
}

INSTANTIATE_TEST_SUITE_P(Each, CpuKernel,
                         testing::Values("avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable",
                                         "emulated_bf16"),
                         [](const auto& info) { return info.param; });

TEST(CpuDispatch, UsesTheFastestKernelUnlessOneIsNamed) {
  const std::vector<std::string> kernels = cpu::available_kernels();
  EXPECT_EQ(kernels.back(), "portable");
  const ForcedKernel none("");
  EXPECT_EQ(cpu::active_kernel(), kernels.front());
  const ForcedKernel portable("portable");
  EXPECT_EQ(cpu::active_kernel(), "portable");
}

TEST(CpuDispatch, RefusesAnUnknownKernelAndListsTheOthers) {
  Pool pool;
  const Tensor x = pool.normal(kBf16, {1, 1, 1, 8});
  const ForcedKernel unknown("mmx");
  for (const std::string& says : {std::string("\"mmx\""), cpu::available_kernels().front()}) {
    EXPECT_TRUE(refused(says, [&] { plan({.q = x, .k = x, .v = x}); }));
  }
}

}  // namespace
}  // namespace fovea::test

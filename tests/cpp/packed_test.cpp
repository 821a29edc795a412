// Packed and paged requests, through the public API.
#include "packed.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "core/sequences.hpp"
#include "refusal.hpp"

namespace fovea::test {
namespace {

using enum DType;

bool all_equal(const Tensor& tensor, double value) {
  return std::ranges::all_of(values(tensor), [value](double x) { return x == value; });
}

/// Compares each request with the reference, and checks the rows outside them.
void expect_matches(Batch& batch, const Inputs& inputs, const Options& options,
                    DType dtype = kFloat32) {
  const Outputs result = batch.run(inputs, options, dtype);
  Options dense = options;
  dense.layout = Layout::kNHD;
  for (std::int64_t b = 0; b < Batch::kRequests; ++b) {
    Inputs own = batch.request(b);
    own.sinks = inputs.sinks;
    if (inputs.kv_lengths) own.kv_lengths = slice(*inputs.kv_lengths, 0, b, b + 1);
    EXPECT_TRUE(matches(Batch::rows(result, b), reference(own, dense),
                        options.quant ? k8BitBounds : kExactBounds))
        << "request " << b;
  }
  for (const Tensor& rows : Batch::padding(result.out, 1)) EXPECT_TRUE(all_equal(rows, 0));
  for (const Tensor& rows : Batch::padding(Batch::lse_of(result), 2)) {
    EXPECT_TRUE(all_equal(rows, -kInf));
  }
}

class Packed : public testing::TestWithParam<bool> {
 protected:
  Batch batch;
  Options options{.quant = GetParam() ? std::optional(Sage{.pv = PvFormat::kFp8}) : std::nullopt};
};

INSTANTIATE_TEST_SUITE_P(, Packed, testing::Bool(),
                         [](const auto& mode) { return mode.param ? "8Bit" : "Exact"; });

TEST_P(Packed, KeysEndToEnd) {
  Inputs inputs = batch.packed();
  for (const bool causal : {false, true}) {
    options.causal = causal;
    expect_matches(batch, inputs, options);
  }
  inputs.kv_lengths = batch.pool.lengths({150, 64, 0, 0, 9});
  expect_matches(batch, inputs, options);
}

TEST_P(Packed, ALooseBoundCostsNoWorkspace) {
  constexpr int kRequests = 64, kKeys = 65;
  Pool pool;
  const Tensor x = pool.tensor(kBFloat16, {std::int64_t{kRequests} * kKeys, 8, 128});
  const Tensor offsets =
      fill(pool.tensor(kInt32, {kRequests + 1}), [](const Index& i) { return i[0] * kKeys; });
  const auto bytes = [&](std::int64_t longest) {
    return plan({.q = x, .k = x, .v = x, .requests = Requests{offsets, kKeys, longest, offsets}},
                options)
        .workspace_bytes();
  };
  EXPECT_EQ(bytes(std::int64_t{1} << 30), bytes(kKeys));
  // One key fewer in each request would halve the blocks.
  EXPECT_LT(bytes(kKeys - 1), bytes(kKeys));
}

// A reciprocal's error grows with the token, and first shows at the end of a page.
TEST(PageSize, DividesExactly) {
  constexpr int kLargest = 1 << 30;
  constexpr int kLastToken = std::numeric_limits<int>::max();
  std::vector<int> sizes{kLargest};
  std::mt19937 random(1);
  for (int size = 1; size <= 4096; ++size) sizes.push_back(size);
  for (int power = 4096; power < kLargest; power *= 2) {
    sizes.insert(sizes.end(), {power, power + 1, 2 * power - 1});
    for (int i = 0; i < 100; ++i) sizes.push_back(power + static_cast<int>(random() % power));
  }
  for (const int size : sizes) {
    const int last_page = kLastToken / size * size;
    for (const int token : {0, size - 1, size, last_page - 1, last_page, kLastToken}) {
      ASSERT_EQ(detail::PageSize(size).column(token), token / size) << token << " / " << size;
    }
  }
}

TEST_P(Packed, KeysInPages) {
  for (const std::int64_t page_size : {1, 5, 16, 48, 64, 1024}) {
    for (const bool apart : {false, true}) {
      SCOPED_TRACE(testing::Message() << "pages of " << page_size << ", apart " << apart);
      Inputs inputs = batch.paged(page_size, apart);
      options.causal = apart;
      options.layout = Layout::kNHD;
      expect_matches(batch, inputs, options);
      options.layout = Layout::kHND;
      inputs.k = swap_layout(inputs.k);
      inputs.v = swap_layout(inputs.v);
      expect_matches(batch, inputs, options);
    }
  }
}

TEST_P(Packed, ModifiersApplyToEachRequest) {
  for (Inputs inputs : {batch.packed(), batch.paged()}) {
    inputs.sinks = batch.pool.normal(kFloat32, {Batch::kHeads}, 2);
    options.window = {40, 3};
    Options capped = options;
    capped.softcap = 2;
    expect_matches(batch, inputs, capped);
    Options skipping = options;
    skipping.sparse = SkipSoftmax{1e-20};
    expect_matches(batch, inputs, skipping);
  }
}

TEST_P(Packed, EachRequestHasTheBitsOfItsDenseCall) {
  options.causal = true;
  const Outputs result = batch.run(batch.paged(), options, kFloat16);
  for (std::int64_t b = 0; b < Batch::kRequests; ++b) {
    EXPECT_EQ(values(Batch::rows(result, b).out),
              values(batch.pool.run(batch.request(b), options).out));
  }
}

TEST_P(Packed, E4M3Widens) {
  for (const auto& [q, kv] : {std::pair{kBFloat16, kFloat8E4M3},
                              {kFloat32, kFloat8E4M3},
                              {kFloat8E4M3, kFloat8E4M3},
                              {kFloat8E4M3, kBFloat16}}) {
    Batch narrow(q, kv);
    expect_matches(narrow, narrow.paged(), options, kFloat16);
  }
}

TEST_P(Packed, ScalesComeFromTheHostOrTheDevice) {
  Inputs inputs = batch.paged();
  options.scale = 0.125;
  const Outputs plain = batch.run(inputs, options);
  std::vector<double> wanted = values(plain.out);
  for (double& value : wanted) value *= -4;

  options.scale = 0.5;
  const auto on_device = [&](double x) {
    return Scale(fill(batch.pool.tensor(kFloat32, {}), [x](const Index&) { return x; }));
  };
  for (const bool device : {false, true}) {
    pages_of(inputs).k_scale = device ? on_device(0.25) : 0.25;
    pages_of(inputs).v_scale = device ? on_device(-4) : -4.0;
    const Outputs scaled = batch.run(inputs, options);
    EXPECT_EQ(values(scaled.out), wanted);
    EXPECT_EQ(values(Batch::lse_of(scaled)), values(Batch::lse_of(plain)));
  }
}

TEST(PackedOutput, RoundsToE4M3AndSaturates) {
  Batch batch;
  Inputs inputs = batch.paged();
  pages_of(inputs).v_scale = 1000.0;
  std::vector<double> wanted = values(batch.run(inputs).out);
  ASSERT_GT(std::ranges::max(wanted), 500);
  for (double& value : wanted) value = E4M3Format::decode(E4M3Format::encode(value));
  pages_of(inputs).fp8_output = true;
  EXPECT_EQ(values(batch.run(inputs, {}, kFloat8E4M3).out), wanted);
}

TEST(PackedOutput, IsWrittenWithoutRequestsOrPages) {
  Batch batch;
  Inputs none = batch.packed();
  requests_of(none) = {batch.pool.lengths({0}), 0, 0, batch.pool.lengths({0})};
  EXPECT_TRUE(all_equal(batch.run(none).out, 0));

  Inputs empty = batch.paged();
  empty.k = empty.v = Tensor::contiguous(nullptr, kFloat16, {0, 16, Batch::kKvHeads, Batch::kDim});
  const Outputs result = batch.run(empty);
  EXPECT_TRUE(all_nan(Batch::rows(result, 0).out));
  EXPECT_TRUE(all_equal(Batch::rows(result, 3).out, 0));
}

/// Faults that only the device can see.
class BadData : public testing::Test {
 protected:
  static constexpr int kEveryRow = -1;

  void SetUp() override { unsetenv("FOVEA_CHECK"); }
  void TearDown() override { unsetenv("FOVEA_CHECK"); }

  /// `broken` is `good` with a fault. Only the rows of request `spoiled` may change, to NaN.
  void expect_contained(const Inputs& good, const Inputs& broken, int spoiled, const char* says) {
    SCOPED_TRACE(says);
    for (const Options& options :
         {Options{}, Options{.quant = Sage{}}, Options{.sparse = SkipSoftmax{1}}}) {
      const Outputs wanted = batch.run(good, options);
      const Outputs result = batch.run(broken, options);
      EXPECT_EQ(all_nan(result.out), spoiled == kEveryRow);
      for (int b = 0; b < Batch::kRequests; ++b) {
        const Outputs rows = Batch::rows(result, b);
        if (b == spoiled || spoiled == kEveryRow) {
          EXPECT_TRUE(all_nan(rows.out) && all_nan(Batch::lse_of(rows)));
        } else {
          EXPECT_EQ(values(rows.out), values(Batch::rows(wanted, b).out)) << "request " << b;
        }
      }
    }
    setenv("FOVEA_CHECK", "1", 1);
    EXPECT_NO_THROW(batch.run(good));
    EXPECT_TRUE(refused(says, [&] { batch.run(broken); }));
    unsetenv("FOVEA_CHECK");
  }

  Batch batch;
};

TEST_F(BadData, QueryOffsets) {
  const auto with = [&](std::int64_t index, int offset, const char* says) {
    Inputs broken = batch.paged();
    store(requests_of(broken).cu_seqlens_q, {index}, offset);
    expect_contained(batch.paged(), broken, kEveryRow, says);
  };
  with(0, -1, "cu_seqlens_q[0] is -1");
  with(2, 131, "cu_seqlens_q[2] is 131 after 132");
  with(5, 215, "cu_seqlens_q[5] is 215");
  with(3, std::numeric_limits<int>::max(), "cu_seqlens_q[3] is 2147483647");
}

TEST_F(BadData, RequestsOverTheLongest) {
  for (const Inputs& good : {batch.packed(), batch.paged()}) {
    Inputs broken = good;
    requests_of(broken).max_q_len = 129;
    expect_contained(good, broken, 0, "130 tokens but max_q_len is 129");
    broken = good;
    requests_of(broken).max_kv_len = 199;
    expect_contained(good, broken, 0, good.kv_lengths ? "max_kv_len, 199" : "max_kv_len is 199");
  }
}

TEST_F(BadData, KeyOffsetsAndLengths) {
  Inputs broken = batch.packed();
  requests_of(broken).cu_seqlens_k = batch.pool.lengths({0, 200, 264, 297, 297, 315});
  expect_contained(batch.packed(), broken, 4, "cu_seqlens_k[5] is 315");
  broken = batch.packed();
  broken.kv_lengths = batch.pool.lengths({200, 64, 34, 0, 17});
  expect_contained(batch.packed(), broken, 2, "kv_lengths[2] is 34; its span");

  broken = batch.paged();
  requests_of(broken).max_kv_len = 1000;
  broken.kv_lengths = batch.pool.lengths({225, 64, 33, 0, 17});
  expect_contained(batch.paged(), broken, 0, "block_table holds at most 224 keys");
  broken.kv_lengths = batch.pool.lengths({200, 64, 33, -1, 17});
  expect_contained(batch.paged(), broken, 3, "kv_lengths[3] is -1");
}

// Together these requests have more keys than there are.
TEST_F(BadData, KeyOffsetsThatDescendStayWithinTheWorkspace) {
  Inputs broken = batch.packed();
  requests_of(broken).cu_seqlens_k = batch.pool.lengths({0, 200, 0, 200, 0, 200});
  const Outputs result = batch.run(broken);
  EXPECT_EQ(values(Batch::rows(result, 0).out),
            values(Batch::rows(batch.run(batch.packed()), 0).out));
  EXPECT_TRUE(all_nan(Batch::rows(result, 3).out));
  EXPECT_TRUE(all_nan(Batch::rows(result, 4).out));
}

TEST_F(BadData, PageNumbers) {
  Inputs broken = batch.paged();
  store(pages_of(broken).block_table, {2, 2}, static_cast<double>(broken.k.shape[0]));
  expect_contained(batch.paged(), broken, 2, "block_table[2, 2] is 70");
  broken = batch.paged(16, true);
  store(pages_of(broken).block_table, {0, 1, 12}, -1);
  expect_contained(batch.paged(), broken, 0, "block_table[0, 1, 12] is -1");
}

class PackedRefusals : public testing::Test {
 protected:
  using Change = std::function<void(Inputs&)>;

  template <class Exception = ValueError>
  void in_plan(Inputs inputs, const char* says, const Change& change, const Options& options = {}) {
    change(inputs);
    EXPECT_TRUE(refused<Exception>(says, [&] { plan(inputs, options); })) << says;
  }

  Batch batch;
  Inputs packed = batch.packed(), paged = batch.paged();
  Change nothing = [](Inputs&) {};
};

TEST_F(PackedRefusals, Shapes) {
  in_plan(packed, "q has shape [214, 4]", [](Inputs& in) { in.q.rank = 2; });
  in_plan(packed, "v has shape [313, 2, 24] but k", [](Inputs& in) { --in.v.shape[0]; });
  in_plan(packed, "q has 3 heads", [](Inputs& in) { in.q.shape[1] = 3; });
  in_plan(packed, "cu_seqlens_k has shape [6]; it needs that of cu_seqlens_q, [5]",
          [](Inputs& in) { --requests_of(in).cu_seqlens_q.shape[0]; });
  in_plan(packed, "expected [requests + 1]",
          [](Inputs& in) { requests_of(in).cu_seqlens_q.shape[0] = 0; });
  in_plan(packed, "max_q_len is -1", [](Inputs& in) { requests_of(in).max_q_len = -1; });
  in_plan(packed, "layout is HND", nothing, {.layout = Layout::kHND});
  in_plan(paged, "k_cache has shape [70, 16, 2]", [](Inputs& in) { in.k.rank = 3; });
  in_plan(paged, "page size in layout NHD is 0", [](Inputs& in) { in.k.shape[1] = 0; });
  in_plan(paged, "block_table has shape [4, 14]",
          [](Inputs& in) { --pages_of(in).block_table.shape[0]; });
  in_plan(paged, "kv_lengths is missing", [](Inputs& in) { in.kv_lengths.reset(); });
  in_plan(paged, "k_scale has shape [2]",
          [&](Inputs& in) { pages_of(in).k_scale = batch.pool.tensor(kFloat32, {2}); });
  in_plan(paged, "v_scale is inf", [](Inputs& in) { pages_of(in).v_scale = kInf; });
  in_plan(paged, "scale times k_scale", [](Inputs& in) { pages_of(in).k_scale = 1e30; },
          {.scale = 1e30});
  in_plan(paged, "neither cu_seqlens_k nor pages",
          [](Inputs& in) { requests_of(in).pages.reset(); });
  in_plan(packed, "both cu_seqlens_k and pages",
          [](Inputs& in) { requests_of(in).pages = Pages{}; });
}

TEST_F(PackedRefusals, Types) {
  in_plan<TypeError>(packed, "k has dtype float8_e4m3fn",
                     [](Inputs& in) { in.k.dtype = in.v.dtype = kFloat8E4M3; });
  in_plan<TypeError>(paged, "q has dtype bfloat16 but k_cache",
                     [](Inputs& in) { in.q.dtype = kBFloat16; });
  in_plan<TypeError>(paged, "v_cache has dtype float8_e4m3fn",
                     [](Inputs& in) { in.v.dtype = kFloat8E4M3; });
  in_plan<TypeError>(paged, "block_table has dtype bool",
                     [](Inputs& in) { pages_of(in).block_table.dtype = kBool; });
  EXPECT_TRUE(refused<TypeError>("unless fp8_output", [&] { batch.run(paged, {}, kFloat8E4M3); }));
  EXPECT_TRUE(
      refused<TypeError>("out has dtype bfloat16", [&] { batch.run(packed, {}, kBFloat16); }));
}

TEST_F(PackedRefusals, WhatHasNoKernel) {
  using Absent = NotImplementedError;
  in_plan<Absent>(paged, "mask is given", [&](Inputs& in) { in.mask = batch.pool.mask({1}); });
  in_plan<Absent>(paged, "only SkipSoftmax", nothing, {.sparse = Sol{}});
  EXPECT_TRUE(refused<Absent>("requests is given", [&] { plan_prepare(paged); }));
  EXPECT_TRUE(
      refused<Absent>("requests is given", [&] { plan_route(paged, {.sparse = SkipSoftmax{}}); }));
}

TEST_F(PackedRefusals, AnotherCallThanPlanned) {
  const Plan planned = plan(paged);
  const Buffer workspace = batch.pool.buffer(planned.workspace_bytes());
  const Outputs outputs{batch.pool.tensor(kFloat16, {Batch::kTokens, Batch::kHeads, Batch::kDim})};
  const auto in_run = [&](const char* says, const Change& change) {
    Inputs inputs = paged;
    change(inputs);
    EXPECT_TRUE(refused(says, [&] { attention(planned, inputs, outputs, workspace); })) << says;
  };
  in_run("requests is missing", [](Inputs& in) { in.requests.reset(); });
  in_run("max_kv_len is 64", [](Inputs& in) { requests_of(in).max_kv_len = 64; });
  in_run("k_scale is 2", [](Inputs& in) { pages_of(in).k_scale = 2.0; });
  in_run("block_table has shape", [](Inputs& in) { --pages_of(in).block_table.shape[1]; });
  in_run("out overlaps block_table",
         [&](Inputs& in) { pages_of(in).block_table.data = outputs.out.data; });
  in_run("cu_seqlens_q has a null address",
         [](Inputs& in) { requests_of(in).cu_seqlens_q.data = nullptr; });
}

}  // namespace
}  // namespace fovea::test

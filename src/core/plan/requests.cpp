#include "core/plan/requests.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <variant>

#include "core/plan/format.hpp"
#include "core/sparse/methods.hpp"

namespace fovea::detail {
namespace {

constexpr DType kFp8 = DType::kFloat8E4M3;

/// Checks [tokens, heads, head size], and returns it as a batch of one.
Shape check_packed(Name name, const Tensor& tensor, const Place& place) {
  check_tensor(name, tensor, place);
  if (tensor.rank != 3) {
    fail(name, " has shape ", shape_of(tensor),
         "; packed requests expect 3 dimensions, [tokens, heads, head size]");
  }
  const Shape shape{1, tensor.shape[0], tensor.shape[1], tensor.shape[2]};
  check_limits(name, shape);
  return shape;
}

Shape check_cache(Name name, const Tensor& cache, Layout layout, const Place& place) {
  check_tensor(name, cache, place);
  if (cache.rank != 4) {
    fail(name, " has shape ", shape_of(cache), "; layout ", layout, " expects 4 dimensions, ",
         layout == Layout::kNHD ? "[pages, page size, heads, head size]"
                                : "[pages, heads, page size, head size]");
  }
  const Shape shape = shape_in(cache, layout);
  if (shape.tokens < kLeastPageSize || shape.tokens > kLargestPageSize ||
      !std::has_single_bit(static_cast<std::uint64_t>(shape.tokens))) {
    fail(name, " has shape ", shape_of(cache), ", so its page size in layout ", layout, " is ",
         shape.tokens, "; expected a power of two from ", kLeastPageSize, " to ", kLargestPageSize);
  }
  check_limits(name, shape);
  return shape;
}

/// Returns the number of requests.
std::int64_t check_offsets(Name name, const Tensor& offsets, const Place& place) {
  check_typed(name, offsets, DType::kInt32, place);
  if (offsets.rank != 1 || offsets.shape[0] == 0) {
    fail(name, " has shape ", shape_of(offsets), "; expected [requests + 1]");
  }
  return offsets.shape[0] - 1;
}

void check_longest(Name name, std::int64_t length) {
  if (length < 0) fail(name, " is ", length, "; it must be at least 0");
}

/// Returns the number of columns.
std::int64_t check_table(const Tensor& table, std::int64_t batch, const Place& place) {
  check_typed({"block_table"}, table, DType::kInt32, place);
  if ((table.rank != 2 && (table.rank != 3 || table.shape[1] != 2)) || table.shape[0] != batch) {
    fail("block_table has shape ", shape_of(table), " and cu_seqlens_q describes ", batch,
         " requests; expected [", batch, ", pages], or [", batch, ", 2, pages] for K and V apart");
  }
  return table.shape[table.rank - 1];
}

void check_scale(Name name, const Scale& scale, const Place& place) {
  const Tensor* tensor = std::get_if<Tensor>(&scale);
  if (tensor == nullptr) return;
  check_typed(name, *tensor, DType::kFloat32, place);
  if (std::ranges::any_of(shape_of(*tensor), [](std::int64_t size) { return size != 1; })) {
    fail(name, " has shape ", shape_of(*tensor), "; expected a number, or a tensor of one element");
  }
}

/// Checks packed K and V, and returns the most keys that a request can have.
std::int64_t check_packed_keys(const Inputs& inputs, const Tensor& offsets, Layout layout,
                               Problem& problem) {
  const Place place{inputs.q.device, {"q"}};
  if (layout != Layout::kNHD) {
    fail("layout is ", layout, " but packed K and V are [tokens, heads, head size]; use NHD");
  }
  problem.sequences.kind = Sequences::Kind::kPacked;
  problem.sequences.pool = check_packed({"k"}, inputs.k, place);
  check_packed({"v"}, inputs.v, place);
  check_input_type({"q"}, inputs.q);
  check_input_type({"k"}, inputs.k);
  if (check_offsets({"cu_seqlens_k"}, offsets, place) != problem.q.batch) {
    fail("cu_seqlens_k has shape ", shape_of(offsets), "; it needs that of cu_seqlens_q, [",
         problem.q.batch + 1, "]");
  }
  return problem.sequences.pool.tokens;
}

/// Checks the caches and their table, and returns the most keys that a request can have.
std::int64_t check_paged_keys(const Inputs& inputs, const Pages& pages, Layout layout,
                              Problem& problem) {
  const Place place{inputs.q.device, {"q"}};
  const Shape pool = check_cache({"k_cache"}, inputs.k, layout, place);
  check_cache({"v_cache"}, inputs.v, layout, place);
  if (inputs.q.dtype != kFp8) check_input_type({"q"}, inputs.q);
  if (inputs.k.dtype != kFp8) check_input_type({"k_cache"}, inputs.k);
  if (!inputs.kv_lengths)
    fail("kv_lengths is missing; paged attention needs each request's length");
  const std::int64_t columns = check_table(pages.block_table, problem.q.batch, place);
  check_scale({"k_scale"}, pages.k_scale, place);
  check_scale({"v_scale"}, pages.v_scale, place);
  problem.sequences.kind = Sequences::Kind::kPaged;
  problem.sequences.pool = pool;
  problem.fp8_output = pages.fp8_output;
  return pool.batch == 0 ? 0 : std::min(columns, kMaxTokens) * pool.tokens;
}

/// The type that E4M3 operands widen to.
DType working_type(const Inputs& inputs) {
  const DType q = inputs.q.dtype;
  const DType k = inputs.k.dtype;
  if (q == kFp8) return k == kFp8 ? DType::kFloat16 : k;
  if (k != q && k != kFp8) {
    fail<TypeError>("q has dtype ", q, " but ", key_name(inputs), " has ", k,
                    pages_of(inputs) != nullptr ? "; the caches need q's dtype, or float8_e4m3fn"
                                                : "; q, k and v need the same dtype");
  }
  return q;
}

void check_options(const Inputs& inputs, const Options& options) {
  if (inputs.mask) {
    fail<NotImplementedError>("mask is given but packed requests take none; use causal, window ",
                              "or kv_lengths");
  }
  if (const Sparsity method = declared(options); method.walk == Sparsity::Walk::kRouted) {
    fail<NotImplementedError>("sparse is ", method.name, ", but packed requests take only ",
                              "SkipSoftmax; use that, or attention on each request");
  }
}

template <class Value>
void check_same(Name name, Value given, Value planned) {
  if (given != planned) {
    fail(name, " is ", given, " but the plan was made for ", planned,
         "; make a plan for this call");
  }
}

double number_of(const Scale& scale) {
  const double* number = std::get_if<double>(&scale);
  return number != nullptr ? *number : 1;
}

const float* factor_of(const Scale& scale) {
  const Tensor* tensor = std::get_if<Tensor>(&scale);
  return tensor != nullptr ? static_cast<const float*>(tensor->data) : nullptr;
}

OffsetsView offsets_view(const Tensor& offsets) {
  return {static_cast<const std::int32_t*>(offsets.data), stride_of(offsets, 0)};
}

}  // namespace

Problem check_requests(const Inputs& inputs, const Requests& requests, const Options& options) {
  check_layout(options.layout);
  check_options(inputs, options);
  const Place place{inputs.q.device, {"q"}};
  Problem problem{.kv = {}, .q = check_packed({"q"}, inputs.q, place)};
  check_longest({"max_q_len"}, requests.max_q_len);
  check_longest({"max_kv_len"}, requests.max_kv_len);
  problem.sequences.query_tokens = problem.q.tokens;
  problem.q.batch = check_offsets({"cu_seqlens_q"}, requests.cu_seqlens_q, place);
  problem.q.tokens = std::min(problem.q.tokens, requests.max_q_len);

  std::int64_t room = 0;
  if (requests.pages && !requests.cu_seqlens_k) {
    room = check_paged_keys(inputs, *requests.pages, options.layout, problem);
  } else if (requests.cu_seqlens_k && !requests.pages) {
    room = check_packed_keys(inputs, *requests.cu_seqlens_k, options.layout, problem);
  } else {
    fail("requests has ", requests.pages ? "both cu_seqlens_k and" : "neither cu_seqlens_k nor",
         " pages; set one of the two");
  }
  check_like_keys(value_name(inputs), inputs.v, key_name(inputs), inputs.k);
  if (inputs.kv_lengths) check_lengths(*inputs.kv_lengths, problem.q.batch, place);

  const Shape& pool = problem.sequences.pool;
  const Shape keys{problem.q.batch, std::min(room, requests.max_kv_len), pool.heads, pool.head_dim};
  check_limits({"q, with every request at max_q_len,"}, problem.q);
  check_limits({"k, with every request at max_kv_len,"}, keys);
  problem.kv = format_of(keys, working_type(inputs));
  problem.kv.has_lengths = true;
  return problem;
}

void fold_scales(const Pages& pages, Problem& problem) {
  const float k_scale = finite_float({"k_scale"}, number_of(pages.k_scale));
  problem.scale = finite_float({"scale times k_scale"}, double{problem.scale} * k_scale);
  problem.out_scale = finite_float({"v_scale"}, number_of(pages.v_scale));
}

void check_as_planned(const std::optional<Requests>& given,
                      const std::optional<Requests>& planned) {
  check_presence({"requests"}, given.has_value(), planned.has_value());
  if (!given || !planned) return;
  check_same({"max_q_len"}, given->max_q_len, planned->max_q_len);
  check_same({"max_kv_len"}, given->max_kv_len, planned->max_kv_len);
  check_presence({"pages"}, given->pages.has_value(), planned->pages.has_value());
  if (!given->pages || !planned->pages) return;
  const auto check_number = [](Name name, const Scale& scale, const Scale& expected) {
    if (scale.index() == expected.index()) check_same(name, number_of(scale), number_of(expected));
  };
  check_number({"k_scale"}, given->pages->k_scale, planned->pages->k_scale);
  check_number({"v_scale"}, given->pages->v_scale, planned->pages->v_scale);
  check_same({"fp8_output"}, given->pages->fp8_output, planned->pages->fp8_output);
}

void check_packed_result(const Outputs& outputs, const Inputs& inputs) {
  const Place place{inputs.q.device, {"q"}};
  const Shape shape = check_packed({"out"}, outputs.out, place);
  if (!std::ranges::equal(shape_of(outputs.out), shape_of(inputs.q))) {
    fail("out has shape ", shape_of(outputs.out), "; it needs the shape of q, ",
         shape_of(inputs.q));
  }
  if (const Pages* pages = pages_of(inputs)) {
    if (pages->fp8_output ? outputs.out.dtype != kFp8 : !is_float(outputs.out.dtype)) {
      fail<TypeError>("out has dtype ", outputs.out.dtype, "; expected ",
                      pages->fp8_output ? "float8_e4m3fn, since fp8_output is set"
                                        : "bfloat16, float16 or float32 unless fp8_output is set");
    }
  }
  if (outputs.lse) {
    check_typed({"lse"}, *outputs.lse, DType::kFloat32, place);
    check_shape({"lse"}, *outputs.lse, "[heads, tokens]", std::array{shape.heads, shape.tokens});
  }
}

void add_requests(const Requests& requests, PrepareArgs& keys, AttendArgs& args) {
  args.q_offsets = offsets_view(requests.cu_seqlens_q);
  if (requests.cu_seqlens_k) keys.v_map = keys.k_map = {offsets_view(*requests.cu_seqlens_k)};
  if (const auto& pages = requests.pages) {
    const Tensor& table = pages->block_table;
    keys.v_map = keys.k_map = {
        .table = static_cast<const std::int32_t*>(table.data),
        .request_stride = stride_of(table, 0),
        .column_stride = stride_of(table, table.rank - 1),
        .page_shift = std::countr_zero(static_cast<std::uint64_t>(keys.sequences.pool.tokens))};
    if (table.rank == 3 && !is_empty(table)) keys.v_map.table += table.strides[1];
    args.score_factor = factor_of(pages->k_scale);
    args.out_factor = factor_of(pages->v_scale);
  }
  args.k_map = keys.k_map;
  args.v_map = keys.v_map;
}

}  // namespace fovea::detail

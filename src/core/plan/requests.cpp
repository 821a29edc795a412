// Plans packed requests, whose keys are packed likewise or lie in pages.
#include "core/plan/plan.hpp"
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
  if (shape.tokens == 0) {
    fail(name, " has shape ", shape_of(cache), ", so its page size in layout ", layout,
         " is 0; it must be at least 1");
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
  const Place place = place_of(inputs);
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
  const Place place = place_of(inputs);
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
  problem.sequences.fp8_keys = inputs.k.dtype == kFp8;
  problem.fp8_output = pages.fp8_output;
  if (pages.total_kv_len && *pages.total_kv_len < 0) {
    fail("total_kv_len is ", *pages.total_kv_len, "; it must be at least 0");
  }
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

}  // namespace

Problem check_requests(const Inputs& inputs, const Requests& requests, const Options& options) {
  check_layout(options.layout);
  check_options(inputs, options);
  const Place place = place_of(inputs);
  Problem problem{.kv = {}, .q = check_packed({"q"}, inputs.q, place)};
  if (requests.max_q_len < 0) fail("max_q_len is ", requests.max_q_len, "; it must be at least 0");
  if (requests.max_kv_len < 0) {
    fail("max_kv_len is ", requests.max_kv_len, "; it must be at least 0");
  }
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
  check_lengths(inputs.kv_lengths, problem.q.batch, place);

  const Shape& pool = problem.sequences.pool;
  const Shape keys{problem.q.batch, std::min(room, requests.max_kv_len), pool.heads, pool.head_dim};
  check_limits({"q, with every request at max_q_len,"}, problem.q);
  if (requests.pages) {
    check_limits({"k, with every request at max_kv_len,"}, keys);
    const std::int64_t all = keys.batch * keys.tokens;
    problem.sequences.key_tokens = std::min(all, requests.pages->total_kv_len.value_or(all));
  } else {
    problem.sequences.key_tokens = pool.tokens;
  }
  problem.kv = format_of(keys, working_type(inputs));
  problem.kv.has_lengths = true;
  return problem;
}

void fold_scales(const Pages& pages, Problem& problem) {
  const float k_scale = finite_float({"k_scale"}, number_of(pages.k_scale));
  problem.scale = finite_float({"scale times k_scale"}, double{problem.scale} * k_scale);
  problem.out_scale = finite_float({"v_scale"}, number_of(pages.v_scale));
}

void check_packed_result(const Outputs& outputs, const Inputs& inputs) {
  const Place place = place_of(inputs);
  const Shape shape = check_packed({"out"}, outputs.out, place);
  check_same_shape({"out"}, outputs.out, inputs.q, place);
  if (const Pages* pages = pages_of(inputs)) {
    if (pages->fp8_output ? outputs.out.dtype != kFp8 : !is_float(outputs.out.dtype)) {
      fail<TypeError>("out has dtype ", outputs.out.dtype, "; expected ",
                      pages->fp8_output ? "float8_e4m3fn, since fp8_output is set"
                                        : "bfloat16, float16 or float32 unless fp8_output is set");
    }
  }
  check_array({"lse"}, outputs.lse, DType::kFloat32, "[heads, tokens]", {shape.heads, shape.tokens},
              place);
}

}  // namespace fovea::detail

// The caller's own pattern, with or without summaries.
#include "core/plan/format.hpp"
#include "core/sparse/methods.hpp"

namespace fovea::detail {
namespace {

/// The batch axis of `pattern.blocks`: negative if it is left out, as leading axes may be.
int batch_axis(const BlockPattern& pattern) {
  return pattern.blocks.rank - (pattern.format == PatternFormat::kBsr ? 3 : 4);
}

void check_indices(const BlockPattern& pattern, const Place& place) {
  if (pattern.indices.has_value() != (pattern.format == PatternFormat::kBsr)) {
    fail("indices is ", pattern.indices ? "given" : "missing",
         "; a pattern has indices if, and only if, its format is BSR");
  }
  if (!pattern.indices) return;
  check_typed({"indices"}, *pattern.indices, DType::kInt32, place);
  if (pattern.indices->rank != 1) {
    fail("indices has shape ", shape_of(*pattern.indices), "; expected one dimension");
  }
}

void check_summary(Name name, const Tensor& summary, DType dtype, Dims shape, Layout layout,
                   const Place& place) {
  check_tensor(name, summary, place);
  if (summary.dtype != dtype) {
    fail<TypeError>(name, " has dtype ", summary.dtype, "; it needs that of k, ", dtype);
  }
  if (!std::ranges::equal(shape_of(summary), shape)) {
    fail(name, " has shape ", shape_of(summary), "; expected ", shape, ", like k in layout ",
         layout, " with one token for each block");
  }
}

void check_pattern(const BlockPattern& pattern, const Problem& problem, int block_size,
                   const Place& place) {
  if (pattern.format > PatternFormat::kBits) {
    fail("pattern has format ", static_cast<int>(pattern.format), "; expected mask, BSR or bits");
  }
  const Name name = blocks_name(pattern.format);
  const Tensor& blocks = pattern.blocks;
  const DType dtype = pattern.format == PatternFormat::kMask ? DType::kBool : DType::kInt32;
  check_typed(name, blocks, dtype, place);
  check_indices(pattern, place);

  const Shape& q = problem.q;
  const auto rows = ceil_div<std::int64_t>(q.tokens, block_size);
  const auto columns = ceil_div<std::int64_t>(problem.kv.tokens, block_size);
  const int first = batch_axis(pattern);
  const auto size = [&](int axis) { return size_along(blocks, first + axis); };
  const auto broadcasts = [&](int axis, std::int64_t to) {
    return size(axis) == 1 || size(axis) == to;
  };
  const auto require = [&](bool fits, const char* axes, std::initializer_list<std::int64_t> shape) {
    if (fits && first <= 0 && broadcasts(0, q.batch) &&
        (broadcasts(1, q.heads) || size(1) == problem.kv.heads)) {
      return;
    }
    fail(name, " has shape ", shape_of(blocks), "; with block_size ", block_size, " it must ", axes,
         " = ", Dims(shape), ". The batch axis may be 1, and the head axis 1 or the key heads, ",
         problem.kv.heads);
  };
  const std::int64_t words = ceil_div<std::int64_t>(columns, kWordBits);
  switch (pattern.format) {
    case PatternFormat::kMask:
      return require(broadcasts(2, rows) && broadcasts(3, columns),
                     "broadcast to [batch, heads, query blocks, key blocks]",
                     {q.batch, q.heads, rows, columns});
    case PatternFormat::kBsr:
      return require(size(2) == rows + 1, "be [batch, heads, query blocks + 1]",
                     {q.batch, q.heads, rows + 1});
    case PatternFormat::kBits:
      return require(size(2) == rows && size(3) == words,
                     "be [batch, heads, query blocks, ceil(key blocks / 32)]",
                     {q.batch, q.heads, rows, words});
  }
}

void check_summaries(const BlockPattern& pattern, const KvFormat& kv, int block_size, Layout layout,
                     const Place& place) {
  if (pattern.k_summary.has_value() != pattern.v_summary.has_value()) {
    fail(pattern.k_summary ? "k_summary is given without v_summary"
                           : "v_summary is given without k_summary",
         "; give both or neither");
  }
  if (!pattern.k_summary || !pattern.v_summary) return;
  const auto blocks = ceil_div<std::int64_t>(kv.tokens, block_size);
  const auto shape = dims_of(with_tokens(shape_of(kv), blocks), layout);
  check_summary({"k_summary"}, *pattern.k_summary, kv.dtype, shape, layout, place);
  check_summary({"v_summary"}, *pattern.v_summary, kv.dtype, shape, layout, place);
}

}  // namespace

Sparsity declare(const BlockSparse& mode) {
  const int size = mode.block_size;
  if (size < kBlock || size > kMaxSparseKeys || size % kBlock != 0) {
    fail("block_size is ", size, "; expected a multiple of ", kBlock, ", from ", kBlock, " to ",
         kMaxSparseKeys);
  }
  if (mode.masked_summaries && size != kBlock) {
    fail("block_size is ", size, "; masked_summaries needs ", kBlock);
  }
  return {.name = "BlockSparse",
          .suffix = "_block_sparse",
          .walk = Sparsity::Walk::kRouted,
          .takes_pattern = true};
}

void fit(const BlockSparse& mode, const Planner& planner, Sparsity& needs) {
  const Problem& problem = planner.problem;
  const auto& pattern = planner.call.inputs.pattern;
  const Place place = place_of(planner.call.inputs);
  planner.check_no_modifiers();
  if (!pattern) fail("pattern is missing; BlockSparse needs the blocks to visit");
  check_pattern(*pattern, problem, mode.block_size, place);
  check_summaries(*pattern, problem.kv, mode.block_size, planner.call.layout, place);
  if (pattern->k_summary && planner.options.causal) {
    fail("causal is true but a block's summary mixes visible and hidden keys; turn causal off, ",
         "or leave out k_summary and v_summary");
  }
  planner.check_key_mask_only();
  planner.check_no_rounded_padding("BlockSparse");
  needs.router = PatternRouter{};
  needs.query_block_size = needs.key_block_size = mode.block_size;
  if (pattern->k_summary && problem.kv.tokens > 0) needs.proxies = Sparsity::Proxies::kGiven;
  needs.masked_proxies = mode.masked_summaries;
}

PatternView pattern_view(const BlockPattern& pattern, std::int64_t query_heads) {
  const Tensor& blocks = pattern.blocks;
  const int first = batch_axis(pattern);
  PatternView view{
      .format = pattern.format,
      .data = blocks.data,
      .batch_stride = stride_of(blocks, first),
      .head_stride = stride_of(blocks, first + 1),
      .row_stride = stride_of(blocks, first + 2),
      .heads_per_pattern = static_cast<int>(query_heads / size_along(blocks, first + 1))};
  if (pattern.indices) {
    view.indices = static_cast<const std::int32_t*>(pattern.indices->data);
    view.index_count = pattern.indices->shape[0];
    view.index_stride = stride_of(*pattern.indices, 0);
  } else {
    view.column_stride = stride_of(blocks, first + 3);
  }
  return view;
}

}  // namespace fovea::detail

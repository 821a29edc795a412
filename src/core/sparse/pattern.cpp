#include "core/sparse/pattern.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace fovea::detail {
namespace {

constexpr std::int64_t kWordBits = 32;

/// The batch axis of `pattern.blocks`: negative if it is left out, as leading axes may be.
int batch_axis(const BlockPattern& pattern) {
  return pattern.blocks.rank - (pattern.format == PatternFormat::kBsr ? 3 : 4);
}

std::int64_t size_along(const Tensor& tensor, int axis) {
  return axis < 0 ? 1 : tensor.shape[axis];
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

}  // namespace

Name blocks_name(const BlockPattern& pattern) {
  if (pattern.format == PatternFormat::kMask) return {"block_mask"};
  return {pattern.format == PatternFormat::kBsr ? "indptr" : "bits"};
}

void check_pattern(const BlockPattern& pattern, const Problem& problem, int block_size,
                   const Place& place) {
  if (pattern.format > PatternFormat::kBits) {
    fail("pattern has format ", static_cast<int>(pattern.format), "; expected mask, BSR or bits");
  }
  const Name name = blocks_name(pattern);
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
  if (pattern.format == PatternFormat::kMask) {
    require(broadcasts(2, rows) && broadcasts(3, columns),
            "broadcast to [batch, heads, query blocks, key blocks]",
            {q.batch, q.heads, rows, columns});
  } else if (pattern.format == PatternFormat::kBsr) {
    require(size(2) == rows + 1, "be [batch, heads, query blocks + 1]",
            {q.batch, q.heads, rows + 1});
  } else {
    const std::int64_t words = ceil_div(columns, kWordBits);
    require(size(2) == rows && size(3) == words,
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
  std::array shape{kv.batch, ceil_div<std::int64_t>(kv.tokens, block_size), kv.heads, kv.head_dim};
  if (layout == Layout::kHND) std::swap(shape[1], shape[2]);
  check_summary({"k_summary"}, *pattern.k_summary, kv.dtype, shape, layout, place);
  check_summary({"v_summary"}, *pattern.v_summary, kv.dtype, shape, layout, place);
}

void check_as_planned(const std::optional<BlockPattern>& given,
                      const std::optional<BlockPattern>& planned) {
  check_presence({"pattern"}, given.has_value(), planned.has_value());
  if (!given || !planned) return;
  if (given->format != planned->format) {
    fail("pattern has another format than the plan was made for; make a plan for these tensors");
  }
  check_as_planned(blocks_name(*given), given->blocks, planned->blocks);
  check_as_planned({"indices"}, given->indices, planned->indices);
  check_as_planned({"k_summary"}, given->k_summary, planned->k_summary);
  check_as_planned({"v_summary"}, given->v_summary, planned->v_summary);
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

#include "cuda/prepared.hpp"

#include <algorithm>

#include "core/check/tensors.hpp"
#include "cuda/carver.hpp"

namespace fovea::cuda {
namespace {

using detail::ceil_div;
using detail::round_up;
using detail::Shape;
using detail::View;

/// Enough runs to fill the GPU while they are summarised, few enough to add up quickly. A short
/// call waits for the host and not for the GPU, so it takes one run, which saves it a launch.
/// Of packed requests, `mean` is the most keys that one has on average.
int run_tokens_for(int tokens, int mean) {
  constexpr int kShort = 1024;
  constexpr int kLeast = 512;
  constexpr int kMostRuns = 32;
  if (tokens <= kShort) return kShort;
  const int runs = std::clamp(ceil_div(mean, kLeast), 1, kMostRuns);
  return std::max(kLeast, round_up(ceil_div(tokens, runs), 2 * kBlock));
}

QuantizedKv carve_quantized(Carver& carver, const KvFormat& format, const Shape& shape,
                            int pooled_runs) {
  const int tokens = static_cast<int>(format.tokens);
  const int head_dim = padded_head_dim(shape.head_dim);
  const std::int64_t heads = format.batch * format.heads;
  const std::int64_t mean = shape.batch * shape.tokens / std::max<std::int64_t>(format.batch, 1);

  QuantizedKv kv;
  kv.run_tokens = run_tokens_for(tokens, static_cast<int>(mean));
  kv.runs = pooled_runs > 0 ? pooled_runs : ceil_div(tokens, kv.run_tokens);
  kv.k = carver.quantized_rows(shape);
  kv.v = carver.quantized_values(shape, format.pv);
  kv.key_mean = carver.take<float>(heads * head_dim);
  kv.channels = carver.take<ValueChannel>(heads * head_dim);
  auto* terms = carver.take<float>(2 * heads * head_dim);
  if (terms != nullptr && format.version > 1) {
    kv.leans = terms;
    kv.inverse_magnitudes = terms + heads * head_dim;
  }
  kv.summaries = carver.take<StoredSummary>(heads * kv.runs * head_dim);
  return kv;
}

}  // namespace

PreparedKv::PreparedKv(const KvFormat& format, const detail::Sequences& sequences, void* buffer,
                       int pooled_runs)
    : shape(shape_of(format)) {
  Carver carver(buffer, sizeof(KvFormat));
  keys.tokens = static_cast<int>(format.tokens);
  keys.blocks = ceil_div(keys.tokens, kBlock);
  const bool masked = format.key_mask != KeyMask::kNone;
  if (masked || format.has_lengths) keys.spans = carver.take<KeySpan>(format.batch);
  if (masked) {
    keys.bias = carver.take<float>(format.batch * keys.blocks * kBlock);
    keys.flags = carver.take<std::uint16_t>(format.batch * keys.blocks);
  }
  if (sequences.ragged() && !format.in_place) {
    shape.batch = 1;
    shape.tokens = key_runs(format, sequences, Shelf::kStepKeys) * Shelf::kStepKeys;
    detail::check_limits({"the copy of every request's keys"}, shape);
    shelf.requests = static_cast<int>(format.batch);
    shelf.firsts = carver.take<int>(format.batch);
  }
  shelf.blocks = ceil_div(static_cast<int>(shape.tokens), kBlock);
  if (format.quantized) {
    quantized = carve_quantized(carver, format, shape, pooled_runs);
  } else if (!format.in_place) {
    // Along routes, TMA is given a tensor that starts a block earlier, which must be mapped.
    if (masked && pooled_runs > 0) carver.take<std::uint16_t>(kBlock * kMaxSparseHeadDim);
    k = carver.aligned_copy(shape, format.dtype);
    v = carver.aligned_copy(shape, format.dtype);
  }
  bytes = carver.size();
}

Scratch::Scratch(const detail::Problem& problem, void* buffer, const Division& division) {
  Carver carver(buffer, 0);
  Shape rows = stored_queries(problem);
  if (!problem.kv.in_place) spans = carver.take<KeySpan>(problem.q.batch);
  if (problem.kv.quantized) {
    quantized = carver.quantized_rows(quantized_queries(problem));
    shifts = carver.take<float>(Carver::padded_rows(quantized_queries(problem)));
  } else if (!problem.q_in_place) {
    q = carver.aligned_copy(rows, problem.kv.dtype);
  }
  if (division.splits > 1 || problem.fp8_output) {
    rows.tokens = division.rows(problem) * division.splits;
    partial = {.out = carver.aligned_copy(rows, DType::kFloat32),
               .lse = {.data = carver.take<float>(rows.batch * rows.heads * rows.tokens),
                       .batch_stride = rows.heads * rows.tokens,
                       .head_stride = rows.tokens,
                       .token_stride = 1}};
  }
  if (problem.sequences.ragged()) {
    requests.most_tiles = static_cast<int>(division.row_tiles(problem));
    requests.at = carver.take<Request>(problem.q.batch);
    requests.owners = carver.take<int>(requests.most_tiles);
    q.batch_stride = partial.out.batch_stride = partial.lse.batch_stride = 0;
  }
  if (problem.dense_mask) {
    const Shape size = mask_words(problem);
    const std::int64_t head = size.tokens * size.head_dim;
    mask = {.words = carver.take<MaskBlocks::Word>(size.batch * size.heads * head),
            .batch_stride = size.batch > 1 ? size.heads * head : 0,
            .head_stride = size.heads > 1 ? head : 0,
            .query_stride = size.tokens > 1 ? size.head_dim : 0};
  }
  bytes = carver.size();
}

bool is_vectorized(const View& view, std::int64_t head_dim, int bytes) {
  const int elements = bytes / detail::element_bytes(view.dtype);
  const std::int64_t steps = view.batch_stride | view.token_stride | view.head_stride | head_dim;
  return view.channel_stride == 1 && steps % elements == 0 &&
         reinterpret_cast<std::uintptr_t>(view.data) % bytes == 0;
}

}  // namespace fovea::cuda

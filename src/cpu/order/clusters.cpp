// One thread takes a whole head through each stage, so the order of every sum is fixed.
#include "cpu/order/clusters.hpp"

#include <algorithm>
#include <numeric>

#include "core/plan/format.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {

Clusters::Clusters(const detail::Problem& problem, void* buffer)
    : sides_{{{problem.q}, {detail::shape_of(problem.kv)}}} {
  if (!problem.sparse.order.by_content()) return;
  detail::Arena arena;
  const auto carve = [&]<class T>(T*& array, std::int64_t count) {
    const std::size_t offset = arena.take(count * sizeof(T));
    if (buffer != nullptr) array = reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + offset);
  };
  const std::int64_t batch = problem.kv.batch;
  for (Tokens& side : sides_) {
    side.slots = detail::round_up<std::int64_t>(side.shape.tokens, kBlock);
    carve(side.features, batch * side.shape.heads * side.slots);
    carve(side.order, batch * side.shape.heads * side.slots);
    carve(side.spare, batch * side.shape.heads * side.slots);
  }
  const std::int64_t heads = batch * problem.kv.heads;
  width_ = detail::round_up(static_cast<int>(problem.kv.head_dim), kFeatures);
  proxy_blocks_ = detail::ceil_div(problem.sparse.key_blocks(problem.kv.tokens), kBlock);
  carve(parts_, batch);
  carve(means_, 2 * heads * width_);
  carve(covariances_, 2 * heads * width_ * width_);
  carve(projections_, 2 * heads * width_);
  carve(steps_, heads);
  carve(tilts_, heads * sides_[kKeys].slots);
  carve(weights_, heads * sides_[kKeys].slots);
  carve(worths_, heads * proxy_blocks_ * kBlock);
  carve(biases_, heads * proxy_blocks_);
  bytes_ = arena.size();
}

Basis Clusters::basis(Side side, Place kv_head) const {
  const std::int64_t first = (2 * sides_[kKeys].flat(kv_head.batch, kv_head.head) + side) * width_;
  const auto width = static_cast<std::size_t>(width_);
  return {{means_ + first, width},
          {covariances_ + first * width_, width * width},
          {projections_ + first, width}};
}

void Clusters::sort_into_parts(const detail::Task& task, std::int64_t batch) const {
  const detail::PrepareArgs& args = task.keys;
  const auto tokens = static_cast<int>(sides_[kKeys].shape.tokens);
  const int length = detail::request_length(static_cast<int>(batch), args.lengths, {}, {}, tokens);
  const auto* keeps = static_cast<const std::uint8_t*>(args.key_mask.data);
  enum Part : std::uint8_t { kSink, kOther, kPadding };
  const auto part_of = [&](int token) {
    const std::int64_t at = batch * args.key_mask.batch_stride + token * args.key_mask.key_stride;
    if (token >= length || (keeps != nullptr && keeps[at] == 0)) return kPadding;
    return task.problem.sparse.order.sinks.has(token) ? kSink : kOther;
  };
  std::array<int, 3> counts{};
  for (int token = 0; token < tokens; ++token) ++counts[part_of(token)];
  parts_[batch] = {counts[kSink], counts[kSink] + counts[kOther], tokens};

  for (const Tokens& side : sides_) {
    std::int32_t* first = side.order + side.start_of({batch, 0, 0});
    std::iota(first, first + side.shape.tokens, 0);
    std::fill(first + side.shape.tokens, first + side.slots, Slots::kPadding);
    if (side.shape.tokens == tokens) {
      std::array next{0, parts_[batch].sinks, parts_[batch].present};
      for (int token = 0; token < tokens; ++token) first[next[part_of(token)]++] = token;
    }
    for (std::int64_t head = 1; head < side.shape.heads; ++head) {
      std::copy_n(first, side.slots, first + head * side.slots);
    }
  }
}

void Clusters::compute(const detail::Task& task) const {
  const detail::Shape& q = task.problem.q;
  const std::int64_t kv_heads = task.problem.kv.heads;
  const std::array views{task.args.q, task.keys.k};
#pragma omp parallel if (q.batch * q.heads * q.tokens * q.head_dim >= kLeastSharedWork)
  {
#pragma omp for
    for (std::int64_t batch = 0; batch < q.batch; ++batch) sort_into_parts(task, batch);
#pragma omp for schedule(dynamic)
    for (std::int64_t i = 0; i < q.batch * kv_heads; ++i) {
      const Place head{i / kv_heads, 0, i % kv_heads};
      for (const Side side : {kQueries, kKeys}) sample_moments(side, views[side], head);
      steps_[i] = fit_bases(basis(kQueries, head), basis(kKeys, head));
    }
    for (const Side side : {kKeys, kQueries}) {
      const Tokens& tokens = sides_[side];
#pragma omp for schedule(dynamic) nowait
      for (std::int64_t i = 0; i < q.batch * tokens.shape.heads; ++i) {
        const Place head{i / tokens.shape.heads, 0, i % tokens.shape.heads};
        const std::int64_t start = tokens.start_of(head);
        const auto cut = [&](detail::Segment root) {
          cut_tree(root, tokens.features + start, tokens.order + start, tokens.spare + start);
        };
        project_tokens(side, views[side], head, task.problem.scale);
        cut(parts(side, head.batch).clustered());
        if (side == kQueries) cut(parts(side, head.batch).padding());
        if (side == kKeys) tilt_blocks(head, task.problem.scale);
      }
    }
  }
}

}  // namespace fovea::cpu

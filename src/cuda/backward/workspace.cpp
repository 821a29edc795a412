#include "cuda/backward/workspace.hpp"

#include <algorithm>

#include "cuda/coarse.hpp"

namespace fovea::cuda::backward {
namespace {

using detail::Problem;
using detail::round_up;
using detail::Shape;

/// Splits the last wave's tiles into as many parts as finish it soonest.
Shares share_out(int tiles, std::int64_t steps, int multiprocessors) {
  // Starting a thread block, and then adding up its sums, each take about as long as this.
  constexpr int kOverheadSteps = 4;
  constexpr int kMostWaves = 2;
  const int last = tiles % multiprocessors;
  Shares best{.whole_tiles = tiles};
  std::int64_t least = steps;
  for (int parts = 2; last > 0 && last * parts <= kMostWaves * multiprocessors; ++parts) {
    const std::int64_t each = ceil_div<std::int64_t>(steps, parts) + kOverheadSteps;
    const std::int64_t time = ceil_div(last * parts, multiprocessors) * each + parts / 2;
    if (time < least) {
      least = time;
      best = {.whole_tiles = tiles - last, .split_tiles = last, .parts = parts};
    }
  }
  return best;
}

Sheet carve_sheet(const Problem& problem, const Shape& stored, int slots, Carver& carver) {
  // Packed request b starts at tile origin / kTileTokens + b, which leaves room for each.
  const std::int64_t tiles = problem.sequences.ragged()
                                 ? stored.tokens / kTileTokens + problem.q.batch
                                 : ceil_div(slots, kTileTokens) * problem.q.batch;
  Sheet sheet{.heads = static_cast<int>(stored.heads),
              .blocks = static_cast<int>(tiles * kTileBlocks)};
  const std::int64_t strips = (std::int64_t{sheet.void_index()} + 1) * kBlockStrips;
  sheet.strips = carver.take<std::uint8_t>(strips * strip_bytes(padded_head_dim(stored.head_dim)));
  sheet.terms = carver.take<Terms>(strips);
  return sheet;
}

}  // namespace

Workspace::Workspace(const Problem& problem, int multiprocessors, Carver& carver) {
  const detail::Ordering& order = problem.sparse.order;
  const std::int64_t batch = problem.q.batch;
  const std::int64_t block_floats = std::int64_t{kBlock} * padded_head_dim(problem.q.head_dim);
  slots_of = {static_cast<int>(order.slots(problem.q.tokens)),
              static_cast<int>(order.slots(problem.kv.tokens))};
  entries = {carver.take<Entry>(batch), static_cast<int>(batch)};
  sheets = {carve_sheet(problem, stored_queries(problem), slots_of[kQueries], carver),
            carve_sheet(problem, stored_keys(problem), slots_of[kKeys], carver)};

  keys.tokens = slots_of[kKeys];
  keys.blocks = ceil_div(keys.tokens, kBlock);
  const bool masked = problem.kv.key_mask != KeyMask::kNone;
  if (masked || problem.kv.has_lengths) keys.spans = carver.take<KeySpan>(batch);
  if (masked) {
    keys.bias = carver.take<float>(batch * keys.blocks * kBlock);
    keys.flags = carver.take<std::uint16_t>(batch * keys.blocks);
  }
  if (problem.kv.dtype == DType::kFloat16) {
    magnitudes = carver.take<Magnitudes>(batch * problem.kv.heads);
  }
  if (order.pads()) {
    slots = {.tokens = carver.take<int>(keys.tokens),
             .lengths = carver.take<std::uint8_t>(round_up(keys.blocks, kTileBlocks)),
             .tile_blocks = problem.sparse.key_block_size / kBlock};
  }
  if (takes_one_sweep(problem)) {
    query_sums = carver.take<float>(sheets[kQueries].void_index() * block_floats);
  }

  if (is_sparse(problem)) {
    const int words = ceil_div(slots_of[kQueries], kBlock * kWarp);
    turned_bits = carver.take<std::uint32_t>(batch * problem.q.heads * keys.blocks * words);
    for (const Side side : {kQueries, kKeys}) {
      rankings[side] = carver.take<int>(sheets[side].void_index());
      shares[side].whole_tiles = sheets[side].void_index();
    }
    return;
  }
  std::int64_t pieces = 0;
  for (const Side side : {kQueries, kKeys}) {
    if (side == kQueries && takes_one_sweep(problem)) continue;
    const std::int64_t heads = side == kKeys ? problem.q.heads / problem.kv.heads : 1;
    const std::int64_t steps = heads * ceil_div(slots_of[opposite(side)], kBlock);
    const Shares& own = shares[side] =
        share_out(sheets[side].void_index() / kTileBlocks, steps, multiprocessors);
    pieces = std::max<std::int64_t>(
        pieces, std::int64_t{own.split_tiles} * own.parts * kTileBlocks * gradients_of(side));
  }
  shares[kQueries].sums = shares[kKeys].sums = carver.take<float>(pieces * block_floats);
}

CoarseWorkspace::CoarseWorkspace(const Problem& fine, Carver& carver)
    : problem(coarse_problem(fine, fine.sparse.query_blocks(fine.q.tokens))) {
  problem.deterministic = true;
  for (detail::View* each : {&q, &out, &d_out, &dq}) {
    *each = carver.aligned_copy(problem.q, fine.kv.dtype);
  }
  for (detail::View* each : {&k, &v, &dk, &dv}) {
    *each = carver.aligned_copy(shape_of(problem.kv), fine.kv.dtype);
  }
  const Shape& shape = problem.q;
  lse = {.data = carver.take<float>(shape.batch * shape.heads * shape.tokens),
         .batch_stride = shape.heads * shape.tokens,
         .head_stride = shape.tokens,
         .token_stride = 1};
}

}  // namespace fovea::cuda::backward

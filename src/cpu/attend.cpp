// The attention loop. A thread takes a tile of queries from its first key to its last, so results
// do not depend on the number of threads.
#include <omp.h>

#include <cstring>
#include <new>

#include "cpu/block_mask.hpp"
#include "cpu/key_walk.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

struct Scratch {
  Tile tile;
  BlockMask mask;
};

KeyBlock key_block(const TileJob& job, int block, int next_block, int count) {
  const KvLayout& layout = job.layout;
  const void* prepared = job.args.prepared;
  const std::size_t start = layout.block_at(job.first.batch, job.kv_head, block);
  return {
      .keys = &object_at<std::byte>(prepared, start),
      .key_scales = job.problem.kv.quantized
                        ? &object_at<float>(prepared, start + layout.key_scales)
                        : nullptr,
      .values = &object_at<std::byte>(prepared, start + layout.values),
      .count = count,
      .ahead = (next_block - block) * static_cast<std::ptrdiff_t>(layout.block_bytes),
  };
}

/// Query i of the tile sees keys up to `diagonal + i`.
template <KeyWalk Walk>
void attend_tile(const TileJob& job, const Walk& walk, std::int64_t diagonal, const Kernel& kernel,
                 Scratch& scratch) {
  auto& [tile, mask] = scratch;
  const LseOffsets offsets = open_tile(job, kernel, tile);
  for (int step = 0; step < walk.steps(); ++step) {
    const int index = walk.block(step);
    mask.read(job, index, diagonal);
    if (mask.keys() == 0) continue;
    const int next = walk.block(std::min(step + 1, walk.steps() - 1));
    const KeyBlock block = key_block(job, index, next, mask.keys());
    kernel.score(tile, block);
    mask.apply(job, tile);
    kernel.accumulate(tile, block);
  }
  close_tile(job, offsets, tile);
}

void reject_tile(const TileJob& job) {
  for (int i = 0; i < job.count; ++i) {
    fill_result(job.args.result, job.query(i), job.head_dim(), kNaN, kNaN);
  }
}

void run_tile(const TileJob& job, const Kernel& kernel, Scratch& scratch) {
  const detail::Problem& problem = job.problem;
  const void* prepared = job.args.prepared;
  if (job.args.check_header && std::memcmp(prepared, &problem.kv, sizeof(KvFormat)) != 0) {
    return reject_tile(job);
  }
  const std::int64_t length =
      object_at<Sequence>(prepared, KvLayout::sequence_at(job.first.batch)).length;
  if (length < 0 || length > problem.kv.tokens) return reject_tile(job);

  const std::int64_t diagonal =
      problem.causal ? job.first.token + length - problem.q.tokens : detail::kMaxTokens;
  attend_tile(job, PrefixWalk(std::min(length, diagonal + job.count)), diagonal, kernel, scratch);
}

std::int64_t tiles_per_head(const detail::Shape& q) {
  return detail::ceil_div<std::int64_t>(q.tokens, kTileQueries);
}

}  // namespace

std::int64_t tile_count(const detail::Shape& q) { return q.batch * q.heads * tiles_per_head(q); }

std::size_t scratch_bytes_per_thread() { return sizeof(Scratch); }

void attend_tiles(const detail::Problem& problem, const Kernel& kernel, int threads,
                  const detail::AttendArgs& args) {
  const KvLayout layout(problem.kv);
  const detail::Shape& q = problem.q;
  const std::int64_t per_head = tiles_per_head(q);
  const std::int64_t tiles = tile_count(q);
#pragma omp parallel num_threads(threads)
  {
    Scratch& scratch = *new (static_cast<Scratch*>(args.scratch) + omp_get_thread_num()) Scratch;
    // Head by head, so that threads share its keys in the cache; within a head from the last tile,
    // which is the longest when causal.
#pragma omp for schedule(dynamic) nowait
    for (std::int64_t index = 0; index < tiles; ++index) {
      const Place first{.batch = index / per_head / q.heads,
                        .token = (per_head - 1 - index % per_head) * kTileQueries,
                        .head = index / per_head % q.heads};
      const auto count =
          static_cast<int>(std::min<std::int64_t>(q.tokens - first.token, kTileQueries));
      const std::int64_t kv_head = first.head / (q.heads / problem.kv.heads);
      run_tile({problem, args, layout, first, count, kv_head}, kernel, scratch);
    }
  }
}

}  // namespace fovea::cpu

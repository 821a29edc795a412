// The attention loop. A thread takes a tile of queries from its first key to its last, so results
// do not depend on the number of threads.
#pragma once

#include "cpu/attend/block_mask.hpp"
#include "cpu/attend/hopper_sum.hpp"
#include "cpu/attend/key_walk.hpp"
#include "cpu/attend/requests.hpp"

namespace fovea::cpu {

/// One thread's state. It lives in the workspace.
class Loop {
 public:
  explicit Loop(const Kernel& kernel) : kernel_(kernel) {}

  void open(const TileJob& job) {
    offsets_ = open_tile(job, kernel_, tile_);
    if (is_fp8()) hopper_.open(job);
  }
  void close(const TileJob& job, const Gates& gates) {
    if (is_fp8()) hopper_.close(tile_);
    close_tile(job, offsets_, tile_, gates);
  }

  /// After `open`.
  [[nodiscard]] int keys_per_step() const { return is_fp8() ? 2 * kBlock : kBlock; }

  template <KeyWalk... Walks>
  void visit(const TileJob& job, const Walks&... walks) {
    hopper_.expect((detail::ceil_div(walks.steps(), 2) + ...));
    (follow(job, walks), ...);
  }

  /// Skip-softmax: visits `kSkipKeys` keys only if one scores at least `margin`, in log2 units,
  /// above its query's running maximum. Sets the flags in `route` of the blocks that it visits.
  template <KeyWalk Walk>
  void visit_or_skip(const TileJob& job, const Walk& walk, float margin,
                     std::span<std::uint8_t> route) {
    static_assert(detail::kSkipKeys == 2 * kBlock);
    best_.fill(detail::kNoScore);
    hopper_.expect(detail::ceil_div(walk.steps(), 2));
    for (int step = 0; step < walk.steps(); step += 2) {
      const KeyStep two = score_two(job, walk, step);
      if (!keeps(two, margin, job.count)) {
        if (is_fp8()) accumulate(KeyStep{});
        continue;
      }
      accumulate(two);
      for (int i = 0; i < 2; ++i) {
        if (two.blocks[i].count > 0) route[walk.block(step + i)] = 1;
      }
    }
  }

 private:
  [[nodiscard]] bool is_fp8() const { return tile_.value_coding == Coding::kFp8; }

  template <KeyWalk Walk>
  void follow(const TileJob& job, const Walk& walk) {
    if (is_fp8()) {
      for (int step = 0; step < walk.steps(); step += 2) accumulate(score_two(job, walk, step));
    } else {
      for (int step = 0; step < walk.steps(); ++step) accumulate(score(job, walk, step, 0));
    }
  }

  template <KeyWalk Walk>
  KeyStep score_two(const TileJob& job, const Walk& walk, int step) {
    KeyStep two{.plain = step + 1 < walk.steps()};
    for (int i = 0; i < 2 && step + i < walk.steps(); ++i) {
      two.blocks[i] = score(job, walk, step + i, i * kBlock);
      two.plain = two.plain && is_fp8() && mask_.is_plain(job);
    }
    return two;
  }

  /// Leaves the masked scores of a step in the tile, from `row` on. If no key of the block counts,
  /// the result's `count` is zero.
  template <KeyWalk Walk>
  KeyBlock score(const TileJob& job, const Walk& walk, int step, int row) {
    mask_.read(job, walk.block(step), walk.biases(step));
    if (mask_.keys() == 0) return {};
    const KeyBlock block =
        block_of(job, job.args.prepared, walk, step, tile_.scores + row, mask_.keys());
    kernel_.score(tile_, block);
    if (job.problem.softcap != 0) kernel_.cap(tile_, block, job.problem.softcap * detail::kLog2E);
    mask_.apply(job, block.scores);
    return block;
  }

  void accumulate(const KeyBlock& block) {
    if (block.count > 0) kernel_.accumulate(tile_, block);
  }

  void accumulate(const KeyStep& step) {
    if (is_fp8()) return hopper_.add(kernel_, step, tile_);
    for (const KeyBlock& block : step.blocks) accumulate(block);
  }

  /// Takes the step's scores into `best_`. NaN reaches any margin, and so does every key that a
  /// query sees first.
  bool keeps(const KeyStep& step, float margin, int queries) {
    int below = 0;
    int scores = 0;
    for (const KeyBlock& block : step.blocks) {
      for (int key = 0; key < block.count; ++key, scores += queries) {
        for (int i = 0; i < queries; ++i) {
          below += block.scores[key][i] - best_[i] < margin ? 1 : 0;
          best_[i] = std::max(best_[i], block.scores[key][i]);
        }
      }
    }
    return below < scores;
  }

  Tile tile_;
  HopperSum hopper_;
  /// Skip-softmax: each query's best score so far.
  std::array<float, kTileQueries> best_;
  BlockMask mask_;
  LseOffsets offsets_;
  const Kernel& kernel_;
};

/// How a call's queries are cut into tiles.
class Tiling {
 public:
  explicit Tiling(const detail::Problem& problem)
      : slots_(problem.sparse.order.slots(problem.q.tokens)),
        size_(size_for(problem.sparse)),
        per_head_(detail::ceil_div<std::int64_t>(slots_, size_)),
        count_(problem.q.batch * problem.q.heads * per_head_) {}

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t per_head() const { return per_head_; }

  /// Head by head, so that threads share its keys in the cache; within a head from the last tile,
  /// which is the longest when causal. Past the end of a packed request a tile has no queries.
  [[nodiscard]] TileJob job(std::int64_t index, const detail::Problem& problem,
                            const detail::AttendArgs& args, const KvStorage& storage,
                            Slots slots) const {
    const std::int64_t heads = problem.q.heads;
    const Place first{.batch = index / per_head_ / heads,
                      .token = (per_head_ - 1 - index % per_head_) * size_,
                      .head = index / per_head_ % heads};
    const auto [origin, queries] = queries_of(problem, args, first.batch);
    slots = slots.of(first.batch, first.head);
    const std::int64_t end = problem.sequences.ragged() ? queries : slots_;
    const int count = slots.filled(
        first.token, static_cast<int>(std::clamp<std::int64_t>(end - first.token, 0, size_)));
    const std::int64_t kv_head = first.head / (heads / problem.kv.heads);
    return {problem, args, storage, slots, first, count, kv_head, origin, queries};
  }

 private:
  /// The queries of a tile share a route. Without attention, one job stands for all that do.
  static int size_for(const detail::Sparsity& sparse) {
    if (sparse.walk == detail::Sparsity::Walk::kRange) return kTileQueries;
    if (sparse.routes_only) return sparse.query_block_size;
    return sparse.query_block_size % kTileQueries == 0 ? kTileQueries : kBlock;
  }

  std::int64_t slots_;
  int size_;
  std::int64_t per_head_, count_;
};

}  // namespace fovea::cpu

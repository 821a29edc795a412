// The backward loop. A thread takes a tile of queries along a walk, and adds to the gradients of
// the tile and of each block that it visits.
#pragma once

#include "cpu/attend/block_mask.hpp"
#include "cpu/attend/key_walk.hpp"
#include "cpu/backward/sums.hpp"

namespace fovea::cpu {

/// What every thread of a backward pass works with.
struct Backward {
  const detail::Task& task;
  const detail::BackwardArgs& args;
  const Kernel& kernel;
  /// K and V as the forward pass packs them, which `Task::args` points to.
  const Prepared& prepared;
  /// The same with the two exchanged.
  const void* exchanged;
  const Sums& sums;
};

/// One thread's state. It lives in the workspace.
class GradientLoop {
 public:
  explicit GradientLoop(const Backward& pass) : pass_(pass) {}

  template <KeyWalk Walk>
  void visit(const TileJob& job, const Walk& walk) {
    if (walk.steps() == 0) return;
    open(job);
    const Kernel& kernel = pass_.kernel;
    for (int step = 0; step < walk.steps(); ++step) {
      mask_.read(job, walk.block(step), walk.biases(step));
      if (mask_.keys() == 0) continue;
      const Place first{job.first.batch, std::int64_t{walk.block(step)} * kBlock, job.kv_head};
      const GradientBlock block{
          .forward =
              block_of(job, job.args.prepared, walk, step, tile_.forward.scores, mask_.keys()),
          .reverse = block_of(job, pass_.exchanged, walk, step, tile_.reverse.scores, mask_.keys()),
          .dk = pass_.sums.dk(first),
          .dv = pass_.sums.dv(first)};
      kernel.score(tile_.forward, block.forward);
      mask_.apply(job, block.forward.scores);
      kernel.score(tile_.reverse, block.reverse);
      kernel.differentiate(tile_, block);
    }
    close(job);
  }

 private:
  void open(const TileJob& job) {
    const KvStorage& storage = job.storage;
    for (Tile* tile : {&tile_.forward, &tile_.reverse}) {
      tile->count = job.count;
      tile->depth = storage.depth;
      tile->channels = storage.channels;
      tile->key_coding = tile->value_coding = storage.key_coding;
    }
    std::ranges::fill(tile_.forward.factor, job.problem.scale * detail::kLog2E);
    std::ranges::fill(tile_.reverse.factor, job.problem.scale);
    for (int c = 0; c < storage.channels; ++c) std::fill_n(tile_.reverse.out[c], job.lanes(), 0.0F);

    Rows q;
    Rows d_out;
    for (int lane = 0; lane < job.count; lane += kPanel) {
      for (int i = 0; i < kPanel; ++i) {
        load_query(job, lane + i, q[i], d_out[i]);
        std::copy_n(q[i].begin(), storage.channels, tile_.q_rows[lane + i]);
        std::copy_n(d_out[i].begin(), storage.channels, tile_.d_out_rows[lane + i]);
      }
      store_queries(pass_.kernel, {q, storage.depth}, lane, tile_.forward);
      store_queries(pass_.kernel, {d_out, storage.depth}, lane, tile_.reverse);
    }
  }

  /// Sets a lane's LSE and delta too. A query with no keys is zeros, like a lane with no query.
  void load_query(const TileJob& job, int lane, Row& q, Row& d_out) {
    const detail::BackwardArgs& args = pass_.args;
    std::fill_n(q.begin(), job.storage.channels, 0.0F);
    std::fill_n(d_out.begin(), job.storage.channels, 0.0F);
    tile_.lse[lane] = kInfinity;
    tile_.delta[lane] = 0;
    if (lane >= job.count) return;
    const Place query = job.query(lane);
    const float lse = args.lse.at(query.batch, query.token, query.head);
    if (lse == -kInfinity) return;

    const int channels = job.head_dim();
    for (const auto* view : {&job.args.q, &args.d_out, &args.out}) job.prefetch_after(*view, lane);
    load_input(job.args.q, query, channels, q.data());
    load_input(args.d_out, query, channels, d_out.data());
    Row row;
    if (const detail::View& gate = pass_.task.sparse.fine_gate; gate.data != nullptr) {
      load_row(gate, query, channels, row.data());
      for (int c = 0; c < channels; ++c) d_out[c] *= row[c];
      // dP and delta cancel only if both see the same numbers.
      if (pass_.kernel.multiplies_bf16 && gate.dtype == DType::kBFloat16) {
        for (int c = 0; c < channels; ++c) d_out[c] = Bf16::decode(Bf16::encode(d_out[c]));
      }
    }
    load_row(args.out, query, channels, row.data());
    float delta = dot(d_out.data(), row.data(), channels);
    if (args.d_lse.data != nullptr) delta -= args.d_lse.at(query.batch, query.token, query.head);
    tile_.lse[lane] = lse * detail::kLog2E;
    tile_.delta[lane] = delta * job.problem.scale;
  }

  void close(const TileJob& job) const {
    const Tile& tile = tile_.reverse;
    Rows rows;
    for (int start = 0; start < job.count; start += kPanel) {
      transpose(&tile.out[0][start], kPitch, tile.channels, kPanel, rows[0].data(), kRowPitch);
      for (int lane = start; lane < std::min(start + kPanel, job.count); ++lane) {
        add_scaled(pass_.sums.dq(job.query(lane)), rows[lane - start].data(), 1, tile.channels);
      }
    }
  }

  GradientTile tile_;
  BlockMask mask_;
  const Backward& pass_;
};

}  // namespace fovea::cpu

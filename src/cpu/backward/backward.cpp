// Shares a backward pass out between threads. A step adds to the gradients of both its queries and
// its keys, so no two threads may have either in common. Each head's tiles, and its blocks, are
// therefore dealt into n parts, and in round r the tiles of part i meet the blocks of part
// (i + r) % n. As n depends only on the shape, so does the order of every sum.
#include <omp.h>

#include <new>

#include "cpu/backward/coarse.hpp"
#include "cpu/route/bits.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

/// Tiles of queries that share a key head.
std::int64_t tiles_per_kv_head(const detail::Problem& problem) {
  return problem.q.heads / problem.kv.heads * Tiling(problem).per_head();
}

int count_parts(const detail::Problem& problem) {
  constexpr std::int64_t kEnoughJobs = 64;
  // A tile is loaded in every round, which costs about as much as a block.
  constexpr std::int64_t kLeastBlocks = 16;
  const std::int64_t most = std::min(
      tiles_per_kv_head(problem), KvStorage(problem.kv, problem.sparse).key_blocks / kLeastBlocks);
  const std::int64_t wanted = detail::ceil_div(kEnoughJobs, problem.kv.batch * problem.kv.heads);
  return static_cast<int>(std::max<std::int64_t>(std::min(wanted, most), 1));
}

/// Offsets within the workspace, which starts with the prepared keys and values.
struct Workspace {
  Workspace(const detail::Problem& problem, int threads) {
    const Prepared prepared(problem, nullptr);
    detail::Arena own(sizeof(GradientLoop));
    list = own.take(prepared.storage.key_blocks * sizeof(int));
    coarse = own.take(coarse_scratch_bytes(problem));
    thread_bytes = own.size();

    detail::Arena arena(prepared.bytes);
    exchanged = arena.take(prepared.bytes);
    sums = arena.take(Sums(problem, prepared.storage, nullptr, nullptr).bytes());
    first_thread = arena.take(threads * thread_bytes);
    bytes = arena.size();
  }

  std::size_t exchanged, sums, first_thread, bytes;
  /// Within one thread's share, which starts with its `GradientLoop`.
  std::size_t list, coarse, thread_bytes;
};

/// Those blocks of a `RangeWalk` that lie in one part and, in a sparse call, on the tile's route.
class PartWalk {
 public:
  /// `list` has room for every block of keys.
  PartWalk(const TileJob& job, const detail::BackwardArgs& args, int part, int parts, int* list)
      : biases_(job.biases()), list_(list) {
    const RangeWalk range(job);
    const RouteBits route(job.problem, args.route_batch_stride);
    // Slots in another order than the tokens' run past the length.
    const int end = job.slots.is_native() ? range.block(range.steps())
                                          : static_cast<int>(job.storage.key_blocks);
    for (int block = part; block < end; block += parts) {
      if (args.route_bits != nullptr ? route.visits(job, block, args.route_bits)
                                     : block >= range.block(0)) {
        list[steps_++] = block;
      }
    }
  }

  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] int block(int step) const { return list_[step]; }
  [[nodiscard]] const Biases& biases(int step) const { return biases_[list_[step]]; }

 private:
  const Biases* biases_;
  const int* list_;
  int steps_ = 0;
};

/// Writes a tile's dQ, and the gradient of its fine gate.
void store_tile(const Backward& pass, const TileJob& job) {
  const detail::BackwardArgs& args = pass.args;
  const int channels = job.head_dim();
  for (int i = 0; i < job.count; ++i) {
    const Place query = job.query(i);
    float* dq = pass.sums.dq(query);
    // A malformed pattern leaves no route for its NaN to spread along.
    const float lse = args.lse.at(query.batch, query.token, query.head);
    if (std::isnan(lse) || !job.has_valid_length()) std::fill_n(dq, channels, kNaN);
    store_row(args.dq, query, channels, dq);
    if (args.d_fine_gate.data == nullptr) continue;
    Row d_gate;
    Row fine;
    load_row(args.d_out, query, channels, d_gate.data());
    load_row(args.out, query, channels, fine.data());
    for (int c = 0; c < channels; ++c) d_gate[c] *= fine[c];
    store_row(args.d_fine_gate, query, channels, d_gate.data());
  }
}

/// What every thread of the team runs. `own` is its share of the workspace.
void differentiate(const Backward& pass, const Workspace& workspace, std::byte* own) {
  const detail::Problem& problem = pass.task.problem;
  const Tiling tiling(problem);
  const auto job_at = [&](std::int64_t index) {
    return tiling.job(index, problem, pass.task.args, pass.prepared.storage,
                      pass.prepared.query_slots);
  };
  const std::int64_t heads = problem.kv.batch * problem.kv.heads;
  const std::int64_t tiles = tiles_per_kv_head(problem);
  const int parts = count_parts(problem);
  GradientLoop& loop = *new (own) GradientLoop(pass);
  int* list = reinterpret_cast<int*>(own + workspace.list);

  for (int round = 0; round < parts; ++round) {
#pragma omp for schedule(dynamic)
    for (std::int64_t i = 0; i < heads * parts; ++i) {
      const auto part = static_cast<int>(i % parts);
      for (std::int64_t tile = part; tile < tiles; tile += parts) {
        const TileJob job = job_at(i / parts * tiles + tile);
        if (job.count == 0 || !job.has_valid_length()) continue;
        loop.visit(job, PartWalk(job, pass.args, (part + round) % parts, parts, list));
      }
    }
  }
  if (problem.sparse.coarse) {
#pragma omp for schedule(dynamic)
    for (std::int64_t i = 0; i < heads; ++i) {
      differentiate_coarse(pass, i / problem.kv.heads, i % problem.kv.heads,
                           own + workspace.coarse);
    }
  }
#pragma omp for nowait
  for (std::int64_t index = 0; index < tiling.count(); ++index) store_tile(pass, job_at(index));
}

}  // namespace

std::int64_t backward_job_count(const detail::Problem& problem) {
  return problem.kv.batch * problem.kv.heads * count_parts(problem);
}

std::size_t backward_bytes(const detail::Problem& problem, int threads) {
  return Workspace(problem, threads).bytes;
}

void run_backward(const detail::Task& task, const detail::BackwardArgs& args, const Kernel& kernel,
                  int threads) {
  const detail::Problem& problem = task.problem;
  const Workspace workspace(problem, threads);
  auto* base = static_cast<std::byte*>(task.args.scratch);

  detail::Task forward = task;
  forward.args.prepared = forward.keys.prepared = base;
  forward.args.result = {.out = args.dq, .lse = {}};
  prepare_blocks(forward);
  detail::Task exchanged = task;
  exchanged.keys.prepared = base + workspace.exchanged;
  std::swap(exchanged.keys.k, exchanged.keys.v);
  prepare_blocks(exchanged);

  const Prepared prepared(problem, base);
  const Packing packing{problem.kv, forward.keys, prepared.storage, problem.sparse,
                        prepared.key_slots};
  const Sums sums(problem, prepared.storage, base, base + workspace.sums);
  const bool sound = fill_unowned_rows(problem, forward.args);
  if (sound) {
    sums.clear(packing);
    const Backward pass{forward, args, kernel, prepared, exchanged.keys.prepared, sums};
#pragma omp parallel num_threads(threads)
    differentiate(pass, workspace,
                  base + workspace.first_thread + omp_get_thread_num() * workspace.thread_bytes);
  }
  sums.store_keys(packing, task.args, sound, args);
}

}  // namespace fovea::cpu

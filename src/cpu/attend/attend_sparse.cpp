// A sparse call: token order, masks, block means and packing, and then each tile's route and walk.
// A route lasts only as long as its tile, so the workspace is linear in the length.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <new>

#include "cpu/attend/loop.hpp"
#include "cpu/route/routers.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

using Kind = detail::Sparsity::Kind;

/// The prepared keys and values come first, then the shared parts, then a part for each thread.
struct Workspace {
  Workspace(const detail::Problem& problem, int threads)
      : kv(problem.kv, problem.sparse), route_size(problem.sparse.blocks(problem.kv.tokens)) {
    detail::Arena own(sizeof(Loop));
    route = own.take(route_size);
    scores = own.take(route_size * sizeof(float));
    spare = own.take(route_size * sizeof(float));
    list = own.take(kv.key_blocks * sizeof(int));
    proxy_biases = own.take((kv.blocks - kv.key_blocks) * sizeof(Biases));
    thread_bytes = own.size();

    detail::Arena all(kv.bytes);
    slots = all.take(Slots::table_bytes(problem.sparse.order, problem.kv.tokens));
    means = all.take(BlockMeans(problem).bytes());
    first_thread = all.take(threads * thread_bytes);
    bytes = all.size();
  }

  KvLayout kv;
  std::size_t route_size;
  /// Offsets within a thread's part, which starts with its `Loop`, and its size.
  std::size_t route, scores, spare, list, proxy_biases, thread_bytes;
  /// Offsets within the workspace, and its size.
  std::size_t slots, means, first_thread, bytes;
};

/// log2 of skip-softmax's threshold.
float skip_margin(const TileJob& job) {
  const auto keys = static_cast<double>(std::max<std::int64_t>(job.length(), 1));
  return static_cast<float>(std::log2(std::min(job.problem.sparse.skip_factor / keys, 1.0)));
}

/// What one thread does with each of its tiles.
class Worker {
 public:
  Worker(const Kernel& kernel, const detail::SparseArgs& args, const BlockMeans& means,
         const Workspace& workspace, void* own)
      : args_(args),
        means_(means),
        loop_(*new (own) Loop(kernel)),
        route_(&object_at<std::uint8_t>(own, workspace.route), workspace.route_size),
        scores_(&object_at<float>(own, workspace.scores)),
        spare_(&object_at<float>(own, workspace.spare)),
        list_(&object_at<int>(own, workspace.list)),
        proxy_biases_(&object_at<Biases>(own, workspace.proxy_biases)) {}

  void write_route(const TileJob& job) {
    const detail::Problem& problem = job.problem;
    find_route(job);
    if (problem.sparse.kind == Kind::kSkip && job.has_valid_length()) walk(job);
    const std::int64_t head = job.first.batch * problem.q.heads + job.first.head;
    const std::int64_t row = head * problem.sparse.blocks(problem.q.tokens) +
                             job.first.token / problem.sparse.block_size;
    std::ranges::copy(route_, args_.routes + row * route_.size());
  }

  void attend(const TileJob& job) {
    if (!job.has_valid_length() || !find_route(job)) return reject_tile(job);
    walk(job);
    Row coarse{};
    if (job.problem.sparse.coarse) coarse = coarse_attention(job, means_, {scores_, route_.size()});
    loop_.close(job, {.gate = args_.gate, .fine_gate = args_.fine_gate, .coarse = coarse.data()});
  }

 private:
  /// Returns false if the caller's pattern is malformed. Skip-softmax finds its route as it walks.
  bool find_route(const TileJob& job) {
    const Kind kind = job.problem.sparse.kind;
    if (kind == Kind::kPattern) return route_pattern(job, args_.pattern, route_);
    if (kind == Kind::kVsa) {
      route_vsa(job, means_, scores_, spare_, route_);
    } else if (kind == Kind::kSol) {
      route_sol(job, means_, scores_, route_);
    } else {
      std::ranges::fill(route_, 0);
    }
    return true;
  }

  void walk(const TileJob& job) {
    loop_.open(job);
    if (job.problem.sparse.kind == Kind::kSkip) {
      return loop_.visit_or_skip(job, RangeWalk(job, detail::kSkipKeys), skip_margin(job), route_);
    }
    loop_.visit(job, RouteWalk(job, route_, list_), ProxyWalk(job, route_, proxy_biases_));
  }

  const detail::SparseArgs& args_;
  const BlockMeans& means_;
  Loop& loop_;
  Route route_;
  float *scores_, *spare_;
  int* list_;
  Biases* proxy_biases_;
};

}  // namespace

std::size_t sparse_workspace_bytes(const detail::Problem& problem, int threads) {
  return Workspace(problem, threads).bytes;
}

void attend_sparse_tiles(const detail::Problem& problem, const Kernel& kernel, int threads,
                         detail::PrepareArgs keys, detail::AttendArgs args,
                         const detail::SparseArgs& sparse) {
  if (!fill_unowned_rows(problem, args)) return;
  const Workspace workspace(problem, threads);
  auto* base = static_cast<std::byte*>(args.scratch);
  args.prepared = keys.prepared = base;
  const Slots slots(problem.sparse.order, problem.kv.tokens,
                    &object_at<std::int32_t>(base, workspace.slots));
  const BlockMeans means(problem, base + workspace.means);
  const bool pooled_proxies = problem.sparse.kind == Kind::kSol;
  const Packing packing{
      .format = problem.kv,
      .args = keys,
      .layout = workspace.kv,
      .sparse = problem.sparse,
      .slots = slots,
      .k_summary = pooled_proxies ? means.view(means.keys(0, 0)) : sparse.k_summary,
      .v_summary = pooled_proxies ? means.view(means.values(0, 0)) : sparse.v_summary};
  pack_masks(packing);
  if (means.bytes() > 0) means.compute(packing);
  if (workspace.kv.depth > 0) pack_blocks(packing);

  const Tiling tiling(problem);
#pragma omp parallel num_threads(threads)
  {
    Worker worker(kernel, sparse, means, workspace,
                  base + workspace.first_thread + omp_get_thread_num() * workspace.thread_bytes);
#pragma omp for schedule(dynamic) nowait
    for (std::int64_t index = 0; index < tiling.count(); ++index) {
      const TileJob job = tiling.job(index, problem, args, workspace.kv, slots);
      if (problem.sparse.routes_only) {
        worker.write_route(job);
      } else if (job.count > 0) {
        worker.attend(job);
      }
    }
  }
}

}  // namespace fovea::cpu

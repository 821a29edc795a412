// Shares a call's tiles out between threads. A thread finds a tile's route just before it walks it,
// so routes are never stored and the workspace is linear in the length.
#include <omp.h>

#include <new>

#include "cpu/attend/loop.hpp"
#include "cpu/prepare/prepared.hpp"
#include "cpu/route/bits.hpp"
#include "cpu/route/route.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

using Walk = detail::Sparsity::Walk;

/// Offsets within one thread's scratch, which starts with its `Loop`.
struct Scratch {
  explicit Scratch(const detail::Problem& problem) {
    const detail::Sparsity& sparse = problem.sparse;
    blocks = is_sparse(problem) ? sparse.key_blocks(problem.kv.tokens) : 0;
    const int proxy_blocks = detail::ceil_div(sparse.proxy_count(problem.kv.tokens), kBlock);
    detail::Arena arena(sizeof(Loop));
    route = arena.take(blocks);
    scores = arena.take(blocks * sizeof(float));
    spare = arena.take(blocks * sizeof(float));
    list = arena.take(blocks * (sparse.key_block_size / kBlock) * sizeof(int));
    proxy_biases = arena.take(proxy_blocks * sizeof(Biases));
    bytes = arena.size();
  }

  /// The length of a route.
  std::size_t blocks;
  std::size_t route, scores, spare, list, proxy_biases, bytes;
};

/// log2 of the threshold of a vote.
float skip_margin(const TileJob& job) {
  const auto keys = static_cast<double>(std::max<std::int64_t>(job.length(), 1));
  return static_cast<float>(std::log2(std::min(job.problem.sparse.skip_factor / keys, 1.0)));
}

/// What one thread does with each of its tiles.
class Worker {
 public:
  Worker(const Kernel& kernel, const detail::SparseArgs& args, const Prepared& prepared,
         const Scratch& scratch, std::byte* own)
      : loop_(*new (own) Loop(kernel)),
        routing_{.args = args,
                 .means = prepared.means,
                 .clusters = prepared.clusters,
                 .route = {reinterpret_cast<std::uint8_t*>(own + scratch.route), scratch.blocks},
                 .scores = {reinterpret_cast<float*>(own + scratch.scores), scratch.blocks},
                 .spare = {reinterpret_cast<float*>(own + scratch.spare), scratch.blocks}},
        list_(reinterpret_cast<int*>(own + scratch.list)),
        proxy_biases_(reinterpret_cast<Biases*>(own + scratch.proxy_biases)) {}

  void write_route(const TileJob& job) {
    const detail::Problem& problem = job.problem;
    find_route(job);
    if (problem.sparse.walk == Walk::kVoted && job.has_valid_length()) walk(job);
    const std::int64_t head = job.first.batch * problem.q.heads + job.first.head;
    const std::int64_t row = head * problem.sparse.query_blocks(problem.q.tokens) + job.route_row();
    std::ranges::copy(routing_.route, routing_.args.routes + row * routing_.route.size());
  }

  void attend(const TileJob& job) {
    const bool foreign = job.args.check_header &&
                         std::memcmp(job.args.prepared, &job.problem.kv, sizeof(KvFormat)) != 0;
    const detail::SparseArgs& args = routing_.args;
    Gates gates{.gate = args.gate, .fine_gate = args.fine_gate, .ungated = args.ungated};
    if (foreign || !job.has_valid_length() || !find_route(job)) {
      for (int i = 0; i < job.count; ++i) fill_query(job, gates, i, kNaN, kNaN);
      return;
    }
    if (args.route_bits != nullptr) {
      RouteBits(job.problem, args.route_batch_stride).write(job, routing_.route, args.route_bits);
    }
    walk(job);
    if (!job.problem.sparse.coarse) return loop_.close(job, gates);
    const Row coarse = coarse_attention(job, routing_);
    gates.coarse = coarse.data();
    loop_.close(job, gates);
  }

 private:
  /// Returns false if the caller's pattern is malformed. A voted walk fills the route as it goes.
  bool find_route(const TileJob& job) {
    const detail::Sparsity& sparse = job.problem.sparse;
    std::ranges::fill(routing_.route, 0);
    return sparse.walk != Walk::kRouted ||
           std::visit([&](const auto& router) { return find_routes(router, job, routing_); },
                      sparse.router);
  }

  void walk(const TileJob& job) {
    const Route route = routing_.route;
    loop_.open(job);
    switch (job.problem.sparse.walk) {
      case Walk::kRange:
        return loop_.visit(job, RangeWalk(job, loop_.keys_per_step()));
      case Walk::kVoted:
        return loop_.visit_or_skip(job, RangeWalk(job, detail::kSkipKeys), skip_margin(job), route);
      case Walk::kRouted:
        return loop_.visit(job, RouteWalk(job, route, list_),
                           ProxyWalk(job, route, biases_of_proxies(job), proxy_biases_));
    }
  }

  [[nodiscard]] const Biases* biases_of_proxies(const TileJob& job) const {
    return job.problem.sparse.order.by_content()
               ? routing_.clusters.biases(job.first.batch, job.kv_head)
               : job.biases() + job.storage.key_blocks;
  }

  Loop& loop_;
  Routing routing_;
  int* list_;
  Biases* proxy_biases_;
};

}  // namespace

std::int64_t tile_count(const detail::Problem& problem) { return Tiling(problem).count(); }

std::size_t scratch_bytes_per_thread(const detail::Problem& problem) {
  return Scratch(problem).bytes;
}

void run_tiles(const detail::Task& task, const Kernel& kernel, int threads) {
  const detail::Problem& problem = task.problem;
  if (!fill_unowned_rows(problem, task.args)) return;
  const Prepared prepared(problem, task.keys.prepared);
  const Scratch scratch(problem);
  const Tiling tiling(problem);
  if (task.sparse.route_bits != nullptr) {
    RouteBits(problem, task.sparse.route_batch_stride).clear(problem, task.sparse.route_bits);
  }
#pragma omp parallel num_threads(threads)
  {
    Worker worker(
        kernel, task.sparse, prepared, scratch,
        static_cast<std::byte*>(task.args.scratch) + omp_get_thread_num() * scratch.bytes);
#pragma omp for schedule(dynamic) nowait
    for (std::int64_t index = 0; index < tiling.count(); ++index) {
      const TileJob job =
          tiling.job(index, problem, task.args, prepared.storage, prepared.query_slots);
      if (problem.sparse.routes_only) {
        worker.write_route(job);
      } else if (job.count > 0) {
        worker.attend(job);
      }
    }
  }
}

}  // namespace fovea::cpu

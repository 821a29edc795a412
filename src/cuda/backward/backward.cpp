#include "cuda/backward/backward.hpp"

#include <optional>

#include "core/check/messages.hpp"
#include "cuda/backward/stages.hpp"
#include "cuda/coarse.hpp"
#include "cuda/stages.hpp"

namespace fovea::cuda::backward {
namespace {

using detail::BackwardArgs;
using detail::Problem;
using detail::Task;
using detail::View;

/// With a null buffer only `bytes` means anything.
class WholeWorkspace {
 public:
  WholeWorkspace(const Problem& problem, int multiprocessors, void* buffer)
      : carver_(buffer, 0), fine(problem, multiprocessors, carver_) {
    if (problem.sparse.coarse) {
      of_means.emplace(means.emplace(problem, carver_).problem, multiprocessors, carver_);
    }
  }
  [[nodiscard]] std::size_t bytes() const { return carver_.size(); }

 private:
  Carver carver_;

 public:
  Workspace fine;
  std::optional<CoarseWorkspace> means;
  std::optional<Workspace> of_means;
};

/// All that follows the order of the slots. `coarse` has been differentiated, if there is one.
void differentiate(const Workspace& work, const Task& task, const BackwardArgs& args,
                   const CoarseWorkspace* coarse, const Family& family, cudaStream_t stream) {
  const Problem& problem = task.problem;
  if (work.keys.spans != nullptr) route_keys(work.keys, work.entries.batch, task.keys, stream);
  find_entries(work, task, args, stream);
  prepare(work, task, args, coarse != nullptr ? coarse->out : View{}, stream);
  std::array<Meetings, 2> meetings{};
  if (is_sparse(problem)) meetings = find_meetings(work, args, stream);

  const auto gradient = [&](const View& to, View CoarseWorkspace::* of_means) {
    return Gradient{to, coarse != nullptr ? coarse->*of_means : View{},
                    is_vectorized(to, problem.q.head_dim, 4)};
  };
  const std::array<std::array<Gradient, 2>, 2> gradients{
      {{gradient(args.dq, &CoarseWorkspace::dq)},
       {gradient(args.dk, &CoarseWorkspace::dk), gradient(args.dv, &CoarseWorkspace::dv)}}};
  const auto limit = [](std::int64_t keys) {
    return keys == Window::kUnlimited ? Sweep::kUnlimited : static_cast<int>(keys);
  };
  // A key that lies before a query has that query after it.
  const std::array reach{limit(problem.window.left),
                         problem.causal ? 0 : limit(problem.window.right)};
  const auto sweep_for = [&](Yield yield) {
    const Side side = resident_side(yield);
    return Sweep{.yield = yield,
                 .tile_blocks = is_sparse(problem) ? 1 : kTileBlocks,
                 .resident = work.sheets[side],
                 .streamed = work.sheets[opposite(side)],
                 .entries = work.entries,
                 .group = static_cast<int>(problem.q.heads / problem.kv.heads),
                 .head_dim = static_cast<int>(problem.q.head_dim),
                 .before = reach[side],
                 .after = reach[opposite(side)],
                 .scale = problem.scale,
                 .magnitudes = work.magnitudes,
                 .slots = work.slots,
                 .meetings = meetings[side],
                 .shares = work.shares[side],
                 .gradients = gradients[side],
                 .query_sums = work.query_sums};
  };
  const auto run_sweep = [&](const Sweep& sweep) {
    family.sweep(sweep, problem.kv, task.queue.stream);
    finish(sweep, problem.kv, stream);
  };
  run_sweep(sweep_for(takes_one_sweep(problem) ? Yield::kBoth : Yield::kKeys));
  Sweep of_queries = sweep_for(Yield::kQueries);
  if (!takes_one_sweep(problem)) return run_sweep(of_queries);
  // The first sweep has left every tile of dQ in memory, as if it were split into one part.
  of_queries.shares = {.split_tiles = of_queries.resident.void_index() / kTileBlocks,
                       .sums = work.query_sums};
  finish(of_queries, problem.kv, stream);
}

}  // namespace

detail::KernelChoice choose(const Problem& problem, const Family& family, int multiprocessors) {
  if (family.sweep == nullptr) {
    detail::fail<NotImplementedError>("backend ", family.name, " has no backward kernel; ",
                                      "gradients need a Hopper GPU or the CPU");
  }
  detail::KernelChoice choice;
  choice.scratch_bytes = WholeWorkspace(problem, multiprocessors, nullptr).bytes();
  choice.name.append(family.name)
      .append(problem.kv.dtype == DType::kFloat16 ? "_fp16" : "_bf16")
      .append("_d" + std::to_string(padded_head_dim(problem.q.head_dim)))
      .append(is_sparse(problem) ? "_routed_backward" : "_backward");
  choice.reason =
      takes_one_sweep(problem)
          ? "One sweep gives all gradients, and adds to dQ in no fixed order."
          : "One sweep gives dK and dV and another dQ, so equal inputs give equal bits.";
  return choice;
}

void run(const Task& task, const BackwardArgs& args, const Family& family, int multiprocessors,
         cudaStream_t stream) {
  const WholeWorkspace whole(task.problem, multiprocessors, task.args.scratch);
  const Workspace& work = whole.fine;
  if (work.slots.tokens != nullptr) {
    order_slots(task.problem.sparse.order,
                {.tokens = work.keys.tokens, .order = {work.slots.tokens}}, stream);
    count_slots(work, stream);
  }
  if (!whole.means || !whole.of_means) {
    return differentiate(work, task, args, nullptr, family, stream);
  }
  const CoarseWorkspace& means = *whole.means;
  pool_tiles(work.slots, task, args, means, stream);
  attend_among_means(means.problem, means.q, means.k, means.v, {means.out, means.lse}, family,
                     multiprocessors, stream);
  Task among_means{means.problem, task.kernel, {.k = means.k, .v = means.v}, {}, {}, task.queue};
  among_means.args.q = means.q;
  differentiate(*whole.of_means, among_means,
                {.out = means.out,
                 .lse = means.lse,
                 .d_out = means.d_out,
                 .d_lse = {},
                 .dq = means.dq,
                 .dk = means.dk,
                 .dv = means.dv,
                 .d_gate = {},
                 .d_fine_gate = {}},
                nullptr, family, stream);
  differentiate(work, task, args, &means, family, stream);
}

}  // namespace fovea::cuda::backward

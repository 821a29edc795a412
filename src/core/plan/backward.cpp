// Plans a backward pass, and refuses the calls that no backend has one for.
#include "fovea/backward.hpp"

#include "core/plan/passes.hpp"
#include "core/plan/plan.hpp"

namespace fovea {
namespace detail {
namespace {

template <class... Pieces>
[[noreturn]] void refuse(const char* mend, Pieces... cause) {
  fail<NotImplementedError>(cause..., ", for which fovea has no backward pass; ", mend);
}

void check_differentiable(const Problem& problem, const Inputs& inputs) {
  const char* const elsewhere = "train this call with PyTorch's attention";
  const Sparsity& sparse = problem.sparse;
  if (pages_of(inputs) != nullptr) refuse("pack the keys end to end", "the keys lie in pages");
  if (sparse.proxies == Sparsity::Proxies::kGiven) {
    refuse("leave out both summaries", "k_summary is given");
  }
  if (sparse.walk == Sparsity::Walk::kVoted || sparse.proxies != Sparsity::Proxies::kNone) {
    refuse("train with dense attention, Vsa, Sla or BlockSparse", "sparse is ", sparse.name);
  }
  if (problem.dense_mask && inputs.mask) {
    refuse("a mask that broadcasts from [batch, 1, 1, keys] has one", "mask has shape ",
           shape_of(*inputs.mask), " and varies by head or query");
  }
  if (problem.softcap != 0) refuse(elsewhere, "softcap is ", problem.softcap);
  if (problem.q.head_dim > kMaxBackwardHeadDim) {
    refuse(elsewhere, "q has head size ", problem.q.head_dim, ", above ", kMaxBackwardHeadDim);
  }
}

/// The fewest that keep the workspace small, or else the most that divide the heads.
int count_backward_passes(const Engine& engine, const Problem& whole) {
  // The gradients are summed in fp32, so the workspace is several times Q. Past this size a part of
  // the heads is long enough to fill a GPU.
  constexpr std::size_t kLargeBytes = std::size_t{1} << 30;
  constexpr int kMostPasses = 4;
  int chosen = 1;
  for (int passes = 1; passes <= kMostPasses; ++passes) {
    if (whole.kv.heads % passes != 0) continue;
    chosen = passes;
    const Problem part = problem_of_pass(engine, whole, passes);
    if (engine.choose_backward(part).scratch_bytes <= kLargeBytes) break;
  }
  return chosen;
}

}  // namespace
}  // namespace detail

Plan plan_backward(const Inputs& inputs, const Options& options) {
  using namespace detail;
  Options exact = options;
  exact.quant.reset();
  const Call call{.stage = Stage::kBackward, .layout = options.layout, .inputs = inputs};
  Problem problem = check_call(call, exact);
  check_differentiable(problem, inputs);
  problem.deterministic = options.deterministic;
  const Engine& engine = fit_to_engine(problem, call, options.backend);
  const bool has_scores = has_rows(problem.q) && problem.kv.tokens > 0;
  return make_plan(engine, problem, call, options.backend,
                   has_scores ? count_backward_passes(engine, problem) : 0);
}

}  // namespace fovea

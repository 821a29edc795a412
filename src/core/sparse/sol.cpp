// Sol-Attn: blocks above a threshold are exact, and the others stand in as their means.
#include "core/sparse/methods.hpp"

namespace fovea::detail {
namespace {

Ordering order_of(TokenOrder order, TokenRange sink, const Planner& planner) {
  switch (order) {
    case TokenOrder::kMorton:
      return planner.ordering(Ordering::Kind::kMorton, "token_order morton", sink);
    case TokenOrder::kHilbert:
      return planner.ordering(Ordering::Kind::kHilbert, "token_order hilbert", sink);
    case TokenOrder::kNative:
      break;
  }
  return {};
}

}  // namespace

Sparsity declare(const Sol& sol) {
  finite_float({"tau"}, sol.tau);
  if (sol.thresh_type > SolThreshold::kExact) {
    fail("thresh_type is ", static_cast<int>(sol.thresh_type), "; expected diag or exact");
  }
  if (sol.token_order > TokenOrder::kHilbert) {
    fail("token_order is ", sol.token_order, "; expected native, morton or hilbert");
  }
  if (sol.sink && (sol.sink->start < 0 || sol.sink->stop < sol.sink->start)) {
    fail("sink is ", *sol.sink, "; expected (start, stop) with 0 <= start <= stop");
  }
  return {.name = "Sol", .suffix = "_sol", .walk = Sparsity::Walk::kRouted, .means = true};
}

void fit(const Sol& sol, const Planner& planner, Sparsity& needs) {
  const KvFormat& kv = planner.problem.kv;
  planner.check_no_modifiers();
  planner.check_self_attention("it keeps each block's neighbours in the same sequence exact");
  planner.check_poolable();
  if (kv.key_mask == KeyMask::kAdditive) {
    fail<NotImplementedError>("mask is additive but Sol cannot weigh the keys of a block's ",
                              "mean; a boolean mask or kv_lengths works");
  }
  TokenRange sink = sol.sink.value_or(TokenRange{});
  if (sink.stop > kv.tokens) {
    fail("sink is ", sink, " but k has ", kv.tokens, " tokens; it must lie within them");
  }
  if (sink.start == sink.stop) sink = {};
  needs.order = order_of(sol.token_order, sink, planner);
  needs.router = SolRouter{.tau = static_cast<float>(sol.tau),
                           .threshold = sol.thresh_type,
                           .sink_begin = static_cast<int>(sink.start) / kBlock,
                           .sink_end = ceil_div(static_cast<int>(sink.stop), kBlock)};
  needs.variances = sol.thresh_type == SolThreshold::kDiag;
  needs.proxies = Sparsity::Proxies::kMeans;
  needs.masked_proxies = true;
}

}  // namespace fovea::detail

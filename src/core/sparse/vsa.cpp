// Video Sparse Attention: tiles of the grid, a fixed number of them kept, and a gated coarse term.
#include "core/sparse/methods.hpp"

namespace fovea::detail {
namespace {

void check_gate(Name name, const std::optional<Tensor>& gate, const Tensor& q, const Place& place) {
  if (!gate) return;
  check_tensor(name, *gate, place);
  if (gate->dtype != q.dtype) {
    fail<TypeError>(name, " has dtype ", gate->dtype, "; it needs that of q, ", q.dtype);
  }
  check_same_shape(name, *gate, q, place);
}

}  // namespace

Sparsity declare(const Vsa& vsa) {
  if (std::isnan(vsa.sparsity) || vsa.sparsity < 0 || vsa.sparsity > 1) {
    fail("sparsity is ", Exact{vsa.sparsity}, "; expected 0 to 1, the share of tiles left out");
  }
  return {.name = "Vsa",
          .suffix = "_vsa",
          .walk = Sparsity::Walk::kRouted,
          .means = true,
          .takes_gates = true};
}

void fit(const Vsa& vsa, const Planner& planner, Sparsity& needs) {
  const Problem& problem = planner.problem;
  const Inputs& inputs = planner.call.inputs;
  planner.check_no_modifiers();
  planner.check_self_attention("its queries and keys lie on one grid");
  planner.check_poolable();
  if (problem.kv.key_mask != KeyMask::kNone || problem.kv.has_lengths) {
    fail<NotImplementedError>(problem.kv.has_lengths ? "kv_lengths" : "mask",
                              " is given but Vsa takes no key padding; cut the padding off, or ",
                              "use any other sparse mode");
  }
  needs.order = planner.ordering(Ordering::Kind::kTiles, "Vsa", {});
  Shape padded = problem.q;
  padded.tokens = needs.order.slots(padded.tokens);
  const std::int64_t tiles = padded.tokens / kBlock;
  if (tiles > kMaxSparseBlocks) {
    fail("grid is ", planner.options.grid.value_or(Grid{}), ", which has ", tiles,
         " tiles of 4x4x4; the limit is ", kMaxSparseBlocks);
  }
  check_limits({"q, padded to whole tiles,"}, padded);
  check_gate({"gate"}, inputs.gate, inputs.q, place_of(inputs));
  check_gate({"fine_gate"}, inputs.fine_gate, inputs.q, place_of(inputs));
  // No epsilon: checkpoints were trained with 217 of 1440 tiles at sparsity 0.85, not 216.
  const double kept = std::ceil((1 - vsa.sparsity) * static_cast<double>(tiles));
  needs.router = VsaRouter{.kept_tiles = std::max(static_cast<int>(kept), 1)};
  needs.coarse = inputs.gate.has_value();
}

}  // namespace fovea::detail

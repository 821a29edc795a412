// Plans `pool` and `select`.
#include "fovea/blocks.hpp"

#include <utility>

#include "core/plan/plan.hpp"
#include "core/sparse/methods.hpp"

namespace fovea {

using namespace detail;

namespace {

void check_routes_by_means(const Options& options, const char* stage) {
  const Sparsity method = declared(options);
  if (method.order.by_content()) {
    fail<NotImplementedError>("sparse is ", method.name, ", whose blocks depend on q and k ",
                              "together, so ", stage, " cannot take it; use route and order");
  }
  if (method.centred) {
    fail<NotImplementedError>("sparse is ", method.name,
                              ", which pools q and k in different ways, ", "so ", stage,
                              " cannot take it; use route");
  }
  if (!method.means) {
    fail("sparse is ", options.sparse ? method.name : "missing", "; ", stage,
         " takes a mode that routes by block means: ", kPoolingMethodNames);
  }
}

Plan make_plan(Problem problem, const Call& call, const Options& options, bool runs) {
  const Engine& engine = engine_for(options.backend, call.inputs.k.device);
  problem.kv.backend = engine.backend();
  problem.sparse.routes_only = true;
  return make_plan(engine, problem, call, options.backend, runs ? 1 : 0);
}

}  // namespace

Inputs detail::inputs_of(const PoolInputs& inputs) {
  return {.k = inputs.x, .mask = inputs.mask, .kv_lengths = inputs.kv_lengths};
}

Inputs detail::inputs_of(const SelectInputs& inputs) {
  std::optional<Tensor> mask = inputs.counts;
  if (mask && mask->rank == 2) {
    mask->rank = 4;
    mask->shape = {mask->shape[0], 1, 1, mask->shape[1]};
    mask->strides = {mask->strides[0], 0, 0, mask->strides[1]};
  }
  return {.q = inputs.q, .k = inputs.k, .v = inputs.k, .mask = mask};
}

Plan plan_pool(const PoolInputs& inputs, const Options& options) {
  const Call call{.stage = Stage::kPool, .layout = options.layout, .inputs = inputs_of(inputs)};
  const Place place{inputs.x.device, {"x"}};
  const Shape x = check_input(place.owner, inputs.x, options.layout, place);
  Problem problem{.kv = format_of(x, inputs.x.dtype), .q = x};
  check_lengths(inputs.kv_lengths, x.batch, place);
  problem.kv.has_lengths = inputs.kv_lengths.has_value();
  if (inputs.mask) {
    check_typed({"mask"}, *inputs.mask, DType::kBool, place);
    if (!is_key_mask_of(*inputs.mask, x)) {
      fail("mask has shape ", shape_of(*inputs.mask), "; pool takes a mask that broadcasts to [",
           x.batch, ", 1, 1, ", x.tokens, "]");
    }
    problem.kv.key_mask = KeyMask::kBoolean;
  }
  if (options.sparse) check_routes_by_means(options, "pool");
  // Of a routed call's needs only the blocks are left, and there are no queries to find routes for.
  const Sparsity needs = plan_sparsity(problem, call, options);
  problem.sparse = {.walk = Sparsity::Walk::kRouted,
                    .order = needs.order,
                    .key_block_size = needs.key_block_size};
  problem.q.heads = 0;
  return make_plan(problem, call, options, x.batch > 0 && x.tokens > 0);
}

std::array<std::int64_t, 4> pool_shape(const Plan& plan) {
  check_stage(plan.data(), Stage::kPool);
  const Problem& problem = plan.data().problem;
  return dims_of(with_tokens(shape_of(problem.kv), problem.sparse.key_blocks(problem.kv.tokens)),
                 plan.data().call.layout);
}

// `select` is `route` on a sequence whose blocks each hold one token: a mean, which pools to
// itself. The counts are its key mask.
Plan plan_select(const SelectInputs& inputs, const Options& options, std::int64_t first_block) {
  check_routes_by_means(options, "select");
  const Call call{.stage = Stage::kSelect, .layout = options.layout, .inputs = inputs_of(inputs)};
  const Place place{inputs.q.device, {"q"}};
  const Shape q = check_activation(place.owner, inputs.q, options.layout, place);
  const Shape k = check_input({"k"}, inputs.k, options.layout, place);
  Problem problem{.kv = format_of(k, inputs.k.dtype), .q = q};
  const DType q_type = inputs.q.dtype == DType::kFloat32 ? inputs.k.dtype : inputs.q.dtype;
  check_query(q, q_type, {"k"}, problem.kv, options.layout);
  if (const auto& counts = inputs.counts) {
    check_typed({"counts"}, *counts, DType::kInt32, place);
    check_shape({"counts"}, *counts, "[batch or 1, key blocks]",
                std::array{counts->shape[0] == 1 ? 1 : k.batch, k.tokens});
  }
  if (k.tokens > kMaxSparseBlocks) {
    fail("k has ", k.tokens, " means; the limit for sparse attention is ", kMaxSparseBlocks);
  }
  if (first_block < 0 || (q.tokens > 0 && first_block > k.tokens - q.tokens)) {
    fail("first_block is ", first_block, " and q has ", q.tokens, " blocks; they must lie among ",
         "the ", k.tokens, " blocks of k");
  }
  plan_modifiers(problem, call.inputs, options);

  Problem sequence = problem;
  sequence.q.tokens = sequence.kv.tokens = k.tokens * kBlock;
  check_limits({"the sequence that the means stand for"}, sequence.q);
  problem.sparse = plan_sparsity(sequence, call, options);
  problem.sparse.order = {.kind = Ordering::Kind::kMeans};
  problem.sparse.first_query_block = static_cast<int>(first_block);
  if (inputs.counts) problem.kv.key_mask = KeyMask::kBoolean;
  return make_plan(problem, call, options, has_rows(q));
}

}  // namespace fovea

#include "core/plan/plan.hpp"

#include <utility>

#include "core/plan/passes.hpp"
#include "core/sparse/methods.hpp"

namespace fovea {
namespace detail {
namespace {

/// Checks K, V and their lengths, and starts their format.
KvFormat check_keys(const Inputs& inputs, Layout layout, const Place& place) {
  const Shape k = check_input({"k"}, inputs.k, layout, place);
  check_input({"v"}, inputs.v, layout, place);
  check_like_keys({"v"}, inputs.v, {"k"}, inputs.k);
  check_lengths(inputs.kv_lengths, k.batch, place);
  KvFormat format = format_of(k, inputs.k.dtype);
  format.has_lengths = inputs.kv_lengths.has_value();
  return format;
}

void check_value_size(const Inputs& inputs) {
  const std::int64_t v = shape_of(inputs.v).back();
  const std::int64_t k = shape_of(inputs.k).back();
  if (v != k) {
    fail<NotImplementedError>(value_name(inputs), " has head size ", v, " but ", key_name(inputs),
                              " has ", k,
                              "; the kernels need them equal, so pad the smaller with zeros");
  }
}

/// A mask with no elements has no address to read, and nothing to say.
bool has_mask(const Inputs& inputs) { return inputs.mask && !is_empty(*inputs.mask); }

MaskAxes axes_of(const std::optional<Tensor>& mask) {
  const auto varies = [&](int from_end) {
    return mask && stride_of(*mask, mask->rank - from_end) != 0;
  };
  return {.batch = varies(4), .heads = varies(3), .queries = varies(2)};
}

KeyMask key_mask_of(const Inputs& inputs) {
  if (!inputs.mask || is_empty(*inputs.mask) || !is_key_mask(*inputs.mask)) return KeyMask::kNone;
  return inputs.mask->dtype == DType::kBool ? KeyMask::kBoolean : KeyMask::kAdditive;
}

void apply_recipe(const std::optional<Sage>& quant, KvFormat& format) {
  if (!quant) return;
  const Sage recipe = resolve(*quant);
  if (format.head_dim > kMaxQuantizedHeadDim) {
    fail<NotImplementedError>("quant is given with head size ", format.head_dim,
                              "; there are 8-bit kernels for 1 to ", kMaxQuantizedHeadDim,
                              ", and exact ones up to ", kMaxHeadDim);
  }
  format.quantized = true;
  format.qk = recipe.qk;
  format.pv = recipe.pv;
  format.k_block = static_cast<std::uint8_t>(recipe.k_block.value_or(0));
  format.smooth_k = format.smooth_v = recipe.smooth;
  format.rotate = recipe.rotate;
}

void check_stage_is_dense(const char* stage, const Inputs& inputs, const Options& options) {
  if (options.sparse || inputs.gate || inputs.fine_gate || inputs.pattern) {
    fail<NotImplementedError>(options.sparse ? "sparse" : "a gate or a pattern", " is given but ",
                              stage, " is a stage of dense attention; use attention");
  }
  if (inputs.requests) {
    fail<NotImplementedError>("requests is given but ", stage,
                              " takes no packed requests; use attention");
  }
}

Problem check_batch(const Inputs& inputs, Layout layout, const Place& place) {
  const Shape q = check_input({"q"}, inputs.q, layout, place);
  return {.kv = check_keys(inputs, layout, place), .q = q};
}

/// Whether the kernel can read Q where it lies.
bool reads_queries_in_place(const Engine& engine, const Problem& problem, const Call& call) {
  const Shape shape = stored_queries(problem);
  return has_rows(shape) && call.inputs.q.dtype == problem.kv.dtype &&
         engine.reads_in_place(view_of(call.inputs.q, call.layout), shape);
}

bool reads_keys_in_place(const Engine& engine, const Problem& problem, const Call& call) {
  const Shape shape = stored_keys(problem);
  if (problem.sequences.ragged() && problem.kv.tokens == 0) return false;
  return !problem.kv.quantized && has_rows(problem.q) && problem.sparse.order.is_native() &&
         engine.reads_in_place(view_of(call.inputs.k, call.layout), shape) &&
         engine.reads_in_place(view_of(call.inputs.v, call.layout), shape);
}

/// Plans `attention` or `route`, which both start from the caller's K.
Plan plan_whole(Stage stage, const Inputs& given, const Options& options) {
  const Call call{.stage = stage, .layout = options.layout, .inputs = inputs_of(stage, given)};
  Problem problem = check_call(call, options);
  const Engine& engine = fit_to_engine(problem, call, options.backend);
  int passes = stage == Stage::kRoute ? int{problem.kv.tokens > 0} : count_passes(problem);
  if (!has_rows(stored_queries(problem))) passes = 0;
  return make_plan(engine, problem, call, options.backend, passes);
}

const char* function_of(Stage stage) {
  switch (stage) {
    case Stage::kPrepare:
      return "prepare";
    case Stage::kAttend:
      return "attend";
    case Stage::kRoute:
      return "route";
    case Stage::kPool:
      return "pool";
    case Stage::kSelect:
      return "select";
    case Stage::kBackward:
      return "backward";
    case Stage::kAttention:
      break;
  }
  return "attention";
}

}  // namespace

Problem check_call(const Call& call, const Options& options) {
  const Layout layout = call.layout;
  const Inputs& inputs = call.inputs;
  const Place place = place_of(inputs);
  Problem problem = inputs.requests ? check_requests(inputs, *inputs.requests, options)
                                    : check_batch(inputs, layout, place);
  const Shape& q = problem.q;
  KvFormat& kv = problem.kv;
  check_query(q, inputs.requests ? kv.dtype : inputs.q.dtype, key_name(inputs), kv, layout);
  check_value_size(inputs);
  if (inputs.mask) check_mask(*inputs.mask, q, kv.tokens, place);
  apply_recipe(options.quant, kv);
  problem.shares_gpu = options.shares_gpu;
  plan_modifiers(problem, inputs, options);
  if (const Pages* pages = pages_of(inputs)) fold_scales(*pages, problem);
  // Smoothing shifts a row's scores, which the softmax ignores but tanh does not.
  if (problem.softcap != 0) kv.smooth_k = false;

  kv.key_mask = key_mask_of(inputs);
  // See `kPaddingBias`. The sparse modes have no dense mask to turn to, and refuse this.
  if (kv.quantized && kv.key_mask == KeyMask::kAdditive && hides_by_position(problem) &&
      !options.sparse) {
    kv.key_mask = KeyMask::kNone;
  }
  problem.dense_mask = has_mask(inputs) && kv.key_mask == KeyMask::kNone;
  problem.mask_axes = axes_of(inputs.mask);
  // V's mean would take in values that such a mask hides, and round the visible ones coarsely.
  if (problem.dense_mask) kv.smooth_v = false;
  problem.sparse = plan_sparsity(problem, call, options);
  problem.sparse.routes_only = call.stage == Stage::kRoute;
  return problem;
}

const Engine& fit_to_engine(Problem& problem, const Call& call, Backend requested) {
  const Engine& engine = engine_for(requested, call.inputs.q.device);
  KvFormat& kv = problem.kv;
  kv.backend = engine.backend();
  kv.in_place = reads_keys_in_place(engine, problem, call);
  kv = engine.complete(kv);
  problem.q_in_place = reads_queries_in_place(engine, problem, call);
  return engine;
}

Plan make_plan(const Engine& engine, const Problem& problem, const Call& call, Backend requested,
               int passes) {
  auto plan = std::make_shared<PlanData>(call, requested, &engine, problem, passes);
  for_each_tensor(plan->call, [](Argument, Tensor* tensor) {
    if (tensor != nullptr) tensor->data = nullptr;
  });
  const bool is_backward = call.stage == Stage::kBackward;
  if (passes == 0) {
    plan->kernel = {.name = "none",
                    .reason = is_backward ? "No query has a key, so every gradient is zero."
                                          : "The output is empty, so nothing runs."};
    return Plan(std::move(plan));
  }
  plan->pass = problem_of_pass(engine, problem, passes);
  plan->kernel = is_backward ? engine.choose_backward(plan->pass) : engine.choose(plan->pass);
  Arena workspace(call.stage == Stage::kAttend ? 0 : plan->kernel.prepared_bytes);
  plan->scratch_offset = workspace.take(plan->kernel.scratch_bytes);
  plan->workspace_bytes = workspace.size();
  return Plan(std::move(plan));
}

void check_stage(const PlanData& plan, Stage stage) {
  if (plan.call.stage == stage) return;
  const auto prefix = [](Stage of) { return of == Stage::kAttention ? "fovea::plan" : "plan_"; };
  const auto suffix = [](Stage of) { return of == Stage::kAttention ? "" : function_of(of); };
  fail("plan is from ", prefix(plan.call.stage), suffix(plan.call.stage), "; ", function_of(stage),
       " needs one from ", prefix(stage), suffix(stage));
}

Inputs inputs_of(Stage stage, const Inputs& inputs) {
  switch (stage) {
    case Stage::kPrepare:
      return {.k = inputs.k, .v = inputs.v, .mask = inputs.mask, .kv_lengths = inputs.kv_lengths};
    case Stage::kAttend:
      return {.q = inputs.q, .mask = inputs.mask, .sinks = inputs.sinks};
    case Stage::kRoute: {
      Inputs used = inputs;
      used.v = used.k;
      used.gate = used.fine_gate = std::nullopt;
      if (used.pattern) used.pattern->k_summary = used.pattern->v_summary = std::nullopt;
      return used;
    }
    case Stage::kAttention:
    case Stage::kPool:
    case Stage::kSelect:
    case Stage::kBackward:
      break;
  }
  return inputs;
}

void check_query(const Shape& q, DType dtype, Name keys, const KvFormat& kv, Layout layout) {
  if (dtype != kv.dtype) {
    fail<TypeError>("q has dtype ", dtype, " but ", keys, " has ", kv.dtype,
                    "; q, k and v need the same dtype");
  }
  if (q.batch != kv.batch) {
    fail("q has batch size ", q.batch, " but ", keys, " has ", kv.batch, "; they must be equal");
  }
  if (q.head_dim != kv.head_dim) {
    fail("q has head size ", q.head_dim, " but ", keys, " has ", kv.head_dim,
         "; they must be equal");
  }
  if (kv.heads == 0 ? q.heads != 0 : q.heads % kv.heads != 0) {
    fail("q has ", q.heads, " heads and ", keys, " has ", kv.heads, " in layout ", layout,
         "; the query heads must be a multiple of the key heads");
  }
}

KvFormat check_prepare_inputs(const Inputs& inputs, Layout layout) {
  const Place place{inputs.k.device, {"k"}};
  KvFormat format = check_keys(inputs, layout, place);
  check_value_size(inputs);
  if (inputs.mask) check_key_mask(*inputs.mask, shape_of(format), place);
  format.key_mask = key_mask_of(inputs);
  return format;
}

}  // namespace detail

using namespace detail;

Plan plan(const Inputs& inputs, const Options& options) {
  return plan_whole(Stage::kAttention, inputs, options);
}

Plan plan_route(const Inputs& inputs, const Options& options) {
  if (!options.sparse) fail("sparse is missing; route needs ", kMethodNames);
  if (inputs.requests || options.window != Window{}) {
    fail<NotImplementedError>(inputs.requests ? "requests" : "window",
                              " is given but route takes none; only attention does");
  }
  Options settings = options;
  if (settings.quant) settings.quant = resolve(*settings.quant);
  // A router chooses before anything is rounded, whereas a vote is on the kernel's own scores.
  if (declared(options).walk == Sparsity::Walk::kRouted) settings.quant.reset();
  return plan_whole(Stage::kRoute, inputs, settings);
}

std::array<std::int64_t, 4> route_shape(const Plan& plan) {
  const Problem& problem = plan.data().problem;
  if (!is_sparse(problem)) fail("plan is for dense attention; only a sparse plan has routes");
  return {problem.q.batch, problem.q.heads, problem.sparse.query_blocks(problem.q.tokens),
          problem.sparse.key_blocks(problem.kv.tokens)};
}

std::array<std::int64_t, 4> route_bits_shape(const Plan& plan) {
  const Problem& problem = plan.data().problem;
  if (problem.sparse.walk != Sparsity::Walk::kRouted) {
    fail("routes is wanted but ", is_sparse(problem) ? problem.sparse.name : "dense attention",
         " follows none; leave it out");
  }
  const Ordering& order = problem.sparse.order;
  return {problem.q.batch, problem.q.heads,
          ceil_div<std::int64_t>(order.slots(problem.q.tokens), kBlock),
          ceil_div<std::int64_t>(order.slots(problem.kv.tokens), std::int64_t{kBlock} * kWordBits)};
}

std::array<std::array<std::int64_t, 3>, 2> order_shapes(const Plan& plan) {
  const Problem& problem = plan.data().problem;
  if (!is_sparse(problem)) fail("plan is for dense attention; only a sparse plan has an order");
  const Ordering& order = problem.sparse.order;
  return {{{problem.q.batch, problem.q.heads, order.slots(problem.q.tokens)},
           {problem.kv.batch, problem.kv.heads, order.slots(problem.kv.tokens)}}};
}

KvFormat plan_prepare(const Inputs& inputs, const Options& options) {
  check_stage_is_dense("prepare", inputs, options);
  KvFormat format = check_prepare_inputs(inputs, options.layout);
  apply_recipe(options.quant, format);
  const Engine& engine = engine_for(options.backend, inputs.k.device);
  format.backend = engine.backend();
  return engine.complete(format);
}

Plan plan_attend(const KvFormat& format, const Inputs& inputs, const Options& options) {
  check_stage_is_dense("attend", inputs, options);
  const Place place = place_of(inputs);
  const Shape q = check_input({"q"}, inputs.q, options.layout, place);
  const Engine& writer = engine_for(format, place.device);
  const bool named = options.backend != Backend::kAuto;
  if (named && buffers_of(options.backend) != buffers_of(format.backend)) {
    fail("backend is ", options.backend, " but prepared is in the format of backend ",
         format.backend, "; use backend auto");
  }
  const Engine& engine = named ? engine_for(options.backend, place.device) : writer;
  check_query(q, inputs.q.dtype, {"prepared"}, format, options.layout);
  if (inputs.kv_lengths && !format.has_lengths) {
    fail("kv_lengths is given but the keys were prepared without it; pass it to prepare");
  }
  if (inputs.mask) check_mask(*inputs.mask, q, format.tokens, place);
  const bool dense_mask = has_mask(inputs);
  Problem problem{
      .kv = format, .q = q, .dense_mask = dense_mask, .mask_axes = axes_of(inputs.mask)};
  problem.shares_gpu = options.shares_gpu;
  plan_modifiers(problem, inputs, options);
  // See `kPaddingBias`.
  if (format.quantized && format.key_mask == KeyMask::kAdditive &&
      (hides_by_position(problem) || dense_mask)) {
    const char* const given = dense_mask ? "mask is given" : "window is given";
    fail<NotImplementedError>(
        options.causal ? "causal is true" : given,
        " but the 8-bit keys were prepared with an additive mask, so a query might see only keys ",
        "that the scales leave out as padding; a boolean mask works in prepare");
  }
  if (dense_mask && format.smooth_v) {
    fail("mask is given but the prepared values were smoothed over all keys; pass a ",
         "[batch, 1, 1, keys] mask to prepare instead, or prepare with smooth turned off");
  }
  if (problem.softcap != 0 && format.smooth_k) {
    fail("softcap is ", problem.softcap, " but the prepared keys were smoothed, which shifts the ",
         "scores under the cap; prepare with smooth turned off");
  }
  const Call call{.stage = Stage::kAttend,
                  .layout = options.layout,
                  .inputs = inputs_of(Stage::kAttend, inputs)};
  problem.q_in_place = reads_queries_in_place(engine, problem, call);
  return make_plan(engine, problem, call, options.backend, has_rows(q) ? 1 : 0);
}

Backend Plan::backend() const { return data_->engine->backend(); }

std::string Plan::kernel() const { return data_->kernel.name; }

std::size_t Plan::workspace_bytes() const { return data_->workspace_bytes; }

std::string Plan::reason() const {
  const Problem& problem = data_->problem;
  if (data_->passes == 0) return data_->kernel.reason;
  const Inputs& inputs = data_->call.inputs;
  const Device device = (data_->call.stage == Stage::kPool ? inputs.k : inputs.q).device;
  std::string text = data_->requested == Backend::kAuto
                         ? concat("Tensors on ", device, " use backend ", backend(), ". ")
                         : concat("Backend ", backend(), " was asked for. ");
  text += data_->kernel.reason;
  if (data_->call.stage == Stage::kBackward) {
    if (data_->passes > 1) text += concat(" The heads take ", data_->passes, " passes.");
    return text;
  }
  if (problem.sparse.means) text.append(" ").append(problem.sparse.name) += " chooses the routes.";
  if (data_->passes > 1) text += " The heads take two passes, which halves the workspace.";
  if (problem.kv.key_mask != KeyMask::kNone) {
    text += " The mask varies only by key, so it is folded into the prepared keys.";
  }
  if (problem.kv.smooth_k && !problem.kv.smooth_v) {
    text += " The mask is applied to each query's scores, so V is not smoothed.";
  }
  if (problem.kv.quantized && problem.softcap != 0) {
    text += " The softcap needs the true scores, so K is not smoothed.";
  }
  return text;
}

}  // namespace fovea

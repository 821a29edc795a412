// The functions that queue work. Each checks what its plan could not know, and then has an engine
// run its part of the one pipeline: prepare, route, attend.
#include "core/check/memory.hpp"
#include "core/plan/passes.hpp"
#include "core/plan/plan.hpp"

namespace fovea {

using namespace detail;

namespace {

/// Checks an output, or a part to be merged, against `like`, the tensor that `place` names.
Result check_result(const Outputs& result, int part, const Tensor& like, Layout layout,
                    const Place& place) {
  const Shape shape = check_activation({"out", part}, result.out, layout, place);
  check_same_shape({"out", part}, result.out, like, place);
  check_array({"lse", part}, result.lse, DType::kFloat32, "[batch, heads, queries]",
              {shape.batch, shape.heads, shape.tokens}, place);
  return {.out = view_of(result.out, layout), .lse = lse_view(result.lse)};
}

void check_contiguous(Name name, const Tensor& tensor, DType dtype, const char* axes, Dims shape,
                      const Place& place) {
  check_typed(name, tensor, dtype, place);
  check_shape(name, tensor, axes, shape);
  if (is_empty(tensor)) return;
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] > 1 && tensor.strides[axis] != stride) {
      fail(name, " has strides ", strides_of(tensor), "; it must be contiguous");
    }
  }
}

/// Checks the type, shape and device of a tensor that goes with `like`, an input of that `owner`.
void check_like(Name name, const Tensor& tensor, Name owner, const Tensor& like) {
  const Place place{like.device, owner};
  check_typed(name, tensor, like.dtype, place);
  check_same_shape(name, tensor, like, place);
}

bool has_gates(const Inputs& inputs) { return inputs.gate || inputs.fine_gate; }

/// Checks the outputs of `attention` or `attend`, and adds them to the call.
void add_outputs(const Plan& plan, const Outputs& outputs, Call& call) {
  const Inputs& inputs = call.inputs;
  if (outputs.lse && has_gates(inputs) && !outputs.ungated) {
    fail(inputs.gate ? "gate" : "fine_gate", " is given with return_lse, but a gated output is no ",
         "softmax and has no LSE; leave out one of the two");
  }
  if (inputs.requests) {
    check_packed_result(outputs, inputs);
  } else {
    check_result(outputs, -1, inputs.q, call.layout, place_of(inputs));
  }
  if (pages_of(inputs) == nullptr && outputs.out.dtype != inputs.q.dtype &&
      outputs.out.dtype != DType::kFloat32) {
    fail<TypeError>("out has dtype ", outputs.out.dtype, "; expected float32 or that of q, ",
                    inputs.q.dtype);
  }
  if (outputs.routes) {
    check_contiguous({"routes"}, *outputs.routes, DType::kInt32,
                     "[batch, heads, query blocks, ceil(key blocks / 32)]", route_bits_shape(plan),
                     place_of(inputs));
  }
  if (outputs.ungated) {
    if (!has_gates(inputs)) fail("ungated is given but there is no gate; leave it out");
    check_like({"ungated"}, *outputs.ungated, {"q"}, inputs.q);
  }
  call.out = outputs.out;
  call.lse = outputs.lse;
  call.route_bits = outputs.routes;
  call.ungated = outputs.ungated;
}

/// Checks what a backward pass reads of the forward one's outputs, and adds that to the call.
void add_saved_outputs(const Plan& plan, Outputs outputs, Call& call) {
  const auto require = [](bool present, const char* name) {
    if (!present) fail(name, " is missing; backward needs it from this call's forward pass");
  };
  require(outputs.lse.has_value(), "lse");
  require(outputs.routes || !is_sparse(plan.data().problem), "routes");
  require(outputs.ungated || !has_gates(call.inputs), "ungated");
  if (outputs.ungated) outputs.out = *outputs.ungated;
  check_like({outputs.ungated ? "ungated" : "out"}, outputs.out, {"q"}, call.inputs.q);
  add_outputs(plan, outputs, call);
  if (outputs.ungated) call.out.reset();
}

void check_gradients(const Gradients& gradients, const Inputs& inputs, const Outputs& outputs) {
  const auto check_optional = [](Name name, const std::optional<Tensor>& tensor, Name owner,
                                 const std::optional<Tensor>& like) {
    if (!tensor) return;
    if (!like) fail(name, " is given but ", owner, " is not; leave it out");
    check_like(name, *tensor, owner, *like);
  };
  const InputGradients& d = gradients.inputs;
  check_like({"d_outputs.out"}, gradients.outputs.out, {"q"}, inputs.q);
  check_optional({"d_outputs.lse"}, gradients.outputs.lse, {"lse"}, outputs.lse);
  check_like({"d_inputs.q"}, d.q, {"q"}, inputs.q);
  check_like({"d_inputs.k"}, d.k, {"k"}, inputs.k);
  check_like({"d_inputs.v"}, d.v, {"v"}, inputs.v);
  check_optional({"d_inputs.gate"}, d.gate, {"gate"}, inputs.gate);
  check_optional({"d_inputs.fine_gate"}, d.fine_gate, {"fine_gate"}, inputs.fine_gate);
}

/// For a call without a single score. A merge of no parts is zero.
void clear_gradients(const PlanData& plan, const BackwardArgs& args, Queue queue) {
  const auto clear = [&](const View& gradient, const Shape& shape) {
    if (gradient.data == nullptr || !has_rows(shape)) return;
    plan.engine->finish({}, shape, {.out = gradient, .lse = {}}, queue);
  };
  for (const View& gradient : {args.dq, args.d_gate, args.d_fine_gate}) {
    clear(gradient, stored_queries(plan.problem));
  }
  for (const View& gradient : {args.dk, args.dv}) clear(gradient, stored_keys(plan.problem));
}

void check_fits_format(const Inputs& inputs, Layout layout, const KvFormat& given,
                       const KvFormat& format) {
  const char* const mend = "; call plan_prepare with these tensors";
  if (format.version != KvFormat::kVersion) {
    fail("the format has version ", format.version, ", which only attend takes", mend);
  }
  if (given.dtype != format.dtype) {
    fail<TypeError>("k has dtype ", given.dtype, " but the format is for ", format.dtype, mend);
  }
  if (shape_of(given) != shape_of(format)) {
    fail("k has shape ", shape_of(inputs.k), " in layout ", layout,
         " but the format is for batch size ", format.batch, ", ", format.tokens, " tokens and ",
         format.heads, " heads of ", format.head_dim, mend);
  }
  if (given.key_mask != format.key_mask) {
    constexpr std::array kKinds{"absent", "boolean", "additive"};
    fail("mask is ", kKinds.at(static_cast<std::size_t>(given.key_mask)),
         " but in the format it is ", kKinds.at(static_cast<std::size_t>(format.key_mask)), mend);
  }
  if (given.has_lengths != format.has_lengths) {
    fail("kv_lengths is ", given.has_lengths ? "given" : "missing", " but the format was made ",
         format.has_lengths ? "with" : "without", " it", mend);
  }
}

/// Starts a call of `stage`, with the inputs that it reads, and checks it against its plan.
Call planned_call(const Plan& plan, Stage stage, const Inputs& inputs) {
  check_stage(plan.data(), stage);
  const Call& planned = plan.data().call;
  Call call{.stage = stage, .layout = planned.layout, .inputs = inputs_of(stage, inputs)};
  check_as_planned(call, planned);
  return call;
}

/// Strides were compared with the plan's already, so only an address can be at fault.
void check_still_in_place(const PlanData& plan, const Inputs& inputs) {
  const auto check = [&](Name name, const Tensor& tensor, const Shape& shape) {
    if (!plan.engine->reads_in_place(view_of(tensor, plan.call.layout), shape)) {
      fail(name, " is at address ", tensor.data, ", less aligned than the tensor that the plan ",
           "was made for; make a plan for these tensors");
    }
  };
  if (plan.problem.q_in_place) check({"q"}, inputs.q, stored_queries(plan.problem));
  if (!plan.problem.kv.in_place) return;
  check(key_name(inputs), inputs.k, stored_keys(plan.problem));
  check(value_name(inputs), inputs.v, stored_keys(plan.problem));
}

/// Runs a call that starts from the caller's keys: all but `attend`.
void run(const PlanData& plan, const Call& call, Buffer workspace, Stream stream) {
  const Tensor used = used_bytes({"workspace"}, workspace, plan.workspace_bytes);
  if (plan.passes == 0) return;
  check_memory(call, {"workspace"}, used, nullptr);
  check_still_in_place(plan, call.inputs);
  const Queue queue{call.inputs.k.device, stream};
  check_device_data(*plan.engine, plan.problem, call.inputs, queue);

  const Engine& engine = *plan.engine;
  void* scratch = static_cast<std::byte*>(workspace.data) + plan.scratch_offset;
  const auto run_pass = [&](const Call& part) {
    const Task task = task_of(part, plan.pass, plan.kernel, workspace.data, scratch, queue);
    if (part.means) return engine.pool(task);
    engine.prepare(task);
    if (is_sparse(task.problem)) engine.route(task);
    if (part.out) engine.attend(task);
  };
  if (plan.passes == 1) return run_pass(call);
  for (int pass = 0; pass < plan.passes; ++pass) run_pass(heads_of_pass(call, pass, plan.passes));
}

void run_routes(const Plan& plan, Call call, const Tensor& routes, Buffer workspace,
                Stream stream) {
  check_contiguous({"routes"}, routes, DType::kBool, "[batch, heads, query blocks, key blocks]",
                   route_shape(plan), {call.inputs.q.device, {"q"}});
  call.routes = routes;
  run(plan.data(), call, workspace, stream);
}

}  // namespace

void attention(const Plan& plan, const Inputs& inputs, const Outputs& outputs, Buffer workspace,
               Stream stream) {
  Call call = planned_call(plan, Stage::kAttention, inputs);
  add_outputs(plan, outputs, call);
  run(plan.data(), call, workspace, stream);
}

void backward(const Plan& plan, const Inputs& inputs, const Outputs& outputs,
              const OutputGradients& d_outputs, const InputGradients& d_inputs, Buffer workspace,
              Stream stream) {
  const PlanData& data = plan.data();
  Call call = planned_call(plan, Stage::kBackward, inputs);
  call.inputs.pattern.reset();  // The routes stand for it.
  add_saved_outputs(plan, outputs, call);
  const Gradients& gradients = call.gradients.emplace(d_outputs, d_inputs);
  check_gradients(gradients, inputs, outputs);
  check_memory(call, {"workspace"}, used_bytes({"workspace"}, workspace, data.workspace_bytes),
               nullptr);
  const Queue queue{inputs.q.device, stream};
  if (data.passes == 0) return clear_gradients(data, backward_args(call, gradients), queue);
  check_still_in_place(data, call.inputs);
  check_device_data(*data.engine, data.problem, call.inputs, queue);
  for (int pass = 0; pass < data.passes; ++pass) {
    const Call part = heads_of_pass(call, pass, data.passes);
    data.engine->backward(task_of(part, data.pass, data.kernel, nullptr, workspace.data, queue),
                          backward_args(part, part.gradients.value_or(gradients)));
  }
}

void route(const Plan& plan, const Inputs& inputs, const Tensor& routes, Buffer workspace,
           Stream stream) {
  run_routes(plan, planned_call(plan, Stage::kRoute, inputs), routes, workspace, stream);
}

void order(const Plan& plan, const Inputs& inputs, const Orders& orders, Buffer workspace,
           Stream stream) {
  const PlanData& data = plan.data();
  Call call = planned_call(plan, Stage::kRoute, inputs);
  const Place place{inputs.q.device, {"q"}};
  const auto [queries, keys] = order_shapes(plan);
  check_contiguous({"orders.queries"}, orders.queries, DType::kInt32, "[batch, heads, slots]",
                   queries, place);
  check_contiguous({"orders.keys"}, orders.keys, DType::kInt32, "[batch, key heads, slots]", keys,
                   place);
  call.query_order = orders.queries;
  call.key_order = orders.keys;
  check_memory(call, {"workspace"}, used_bytes({"workspace"}, workspace, data.workspace_bytes),
               nullptr);
  const Queue queue{place.device, stream};
  check_device_data(*data.engine, data.problem, call.inputs, queue);
  Problem problem = data.problem;
  // With no queries or no keys there is nothing to order the others by.
  if (data.passes == 0 && problem.sparse.order.by_content()) problem.sparse.order = {};
  void* scratch = static_cast<std::byte*>(workspace.data) + data.scratch_offset;
  call.inputs.pattern.reset();  // No order depends on it, and it may have no heads.
  data.engine->order(task_of(call, problem, data.kernel, workspace.data, scratch, queue));
}

void select(const Plan& plan, const SelectInputs& inputs, const Tensor& routes, Buffer workspace,
            Stream stream) {
  run_routes(plan, planned_call(plan, Stage::kSelect, inputs_of(inputs)), routes, workspace,
             stream);
}

void pool(const Plan& plan, const PoolInputs& inputs, const Pooled& pooled, Buffer workspace,
          Stream stream) {
  Call call = planned_call(plan, Stage::kPool, inputs_of(inputs));
  const Place place{inputs.x.device, {"x"}};
  check_tensor({"means"}, pooled.means, place);
  check_shape({"means"}, pooled.means, "x's, with a token for each block", pool_shape(plan));
  if (pooled.means.dtype != inputs.x.dtype && pooled.means.dtype != DType::kFloat32) {
    fail<TypeError>("means has dtype ", pooled.means.dtype, "; expected float32 or that of x, ",
                    inputs.x.dtype);
  }
  const Shape shape = shape_in(pooled.means, call.layout);
  check_array({"counts"}, pooled.counts, DType::kInt32, "[batch, blocks]",
              {shape.batch, shape.tokens}, place);
  call.means = pooled.means;
  call.counts = pooled.counts;
  run(plan.data(), call, workspace, stream);
}

void prepare(const KvFormat& format, const Inputs& inputs, Layout layout, Buffer prepared,
             Stream stream) {
  const KvFormat given = check_prepare_inputs(inputs, layout);
  const Queue queue{inputs.k.device, stream};
  const Engine& engine = engine_for(format, queue.device);
  check_fits_format(inputs, layout, given, format);
  const Call call{
      .stage = Stage::kPrepare, .layout = layout, .inputs = inputs_of(Stage::kPrepare, inputs)};
  check_memory(call, {"prepared"}, used_bytes({"prepared"}, prepared, format.bytes), nullptr);
  const Problem problem{.kv = format, .q = {}};
  check_device_data(engine, problem, call.inputs, queue);
  engine.prepare(task_of(call, problem, {}, prepared.data, nullptr, queue));
}

void attend(const Plan& plan, const Inputs& inputs, Buffer prepared, const Outputs& outputs,
            Buffer workspace, Stream stream) {
  const PlanData& data = plan.data();
  Call call = planned_call(plan, Stage::kAttend, inputs);
  add_outputs(plan, outputs, call);
  const Tensor used = used_bytes({"workspace"}, workspace, data.workspace_bytes);
  const Tensor keys = used_bytes({"prepared"}, prepared, data.problem.kv.bytes);
  if (data.passes == 0) return;
  check_memory(call, {"workspace"}, used, &keys);
  check_still_in_place(data, call.inputs);
  const Queue queue{inputs.q.device, stream};
  check_device_header(*data.engine, data.problem.kv, prepared.data, queue);
  data.engine->attend(
      task_of(call, data.problem, data.kernel, prepared.data, workspace.data, queue));
}

void finish(std::span<const Outputs> parts, const Outputs& outputs, Layout layout, Stream stream) {
  if (parts.empty() || parts.size() > kMaxParts) {
    fail("parts has ", parts.size(), " entries; expected 1 to ", kMaxParts);
  }
  const Tensor& first = parts.front().out;
  const Place place{first.device, {"out", 0}};
  const Shape shape = check_activation(place.owner, first, layout, place);
  if (outputs.routes || outputs.ungated) {
    fail(outputs.routes ? "routes" : "ungated", " is given but finish writes none; leave it out");
  }
  const Result merged = check_result(outputs, -1, first, layout, place);
  MemoryCheck memory;
  memory.writes({"out"}, outputs.out);
  if (outputs.lse) memory.writes({"lse"}, *outputs.lse);

  std::vector<Result> results;
  results.reserve(parts.size());
  for (const Outputs& part : parts) {
    const int index = static_cast<int>(results.size());
    if (!part.lse) fail(Name{"lse", index}, " is missing; every part needs its LSE");
    results.push_back(check_result(part, index, first, layout, place));
    memory.reads({"out", index}, part.out);
    memory.reads({"lse", index}, *part.lse);
  }
  const Engine& engine = engine_for(Backend::kAuto, place.device);
  if (has_rows(shape)) engine.finish(results, shape, merged, {place.device, stream});
}

}  // namespace fovea

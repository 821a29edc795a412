// The functions that queue work. Each checks what its plan could not know, and then has an engine
// run its part of the one pipeline: prepare, route, attend.
#include "core/check/memory.hpp"
#include "core/check/outputs.hpp"
#include "core/plan/passes.hpp"
#include "core/plan/plan.hpp"

namespace fovea {

using namespace detail;

namespace {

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
  check_gradients(call.gradients.emplace(Gradients{d_outputs, d_inputs}), inputs, outputs);
  check_memory(call, {"workspace"}, used_bytes({"workspace"}, workspace, data.workspace_bytes),
               nullptr);
  const Queue queue{inputs.q.device, stream};
  if (data.passes == 0) return clear_gradients(data, backward_args(call), queue);
  check_still_in_place(data, call.inputs);
  check_device_data(*data.engine, data.problem, call.inputs, queue);
  for (int pass = 0; pass < data.passes; ++pass) {
    const Call part = heads_of_pass(call, pass, data.passes);
    data.engine->backward(task_of(part, data.pass, data.kernel, nullptr, workspace.data, queue),
                          backward_args(part));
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

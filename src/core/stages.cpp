// The calls that queue work. Each checks what its plan could not know, then hands over to an
// engine.
#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "core/check/device.hpp"
#include "core/check/memory.hpp"
#include "core/check/messages.hpp"
#include "core/check/tensors.hpp"
#include "core/plan/backends.hpp"
#include "core/plan/format.hpp"
#include "core/plan/passes.hpp"
#include "core/plan/plan.hpp"
#include "core/plan/requests.hpp"
#include "core/sparse/pattern.hpp"
#include "core/sparse/plan.hpp"
#include "fovea/attention.hpp"

namespace fovea {

using namespace detail;

namespace {

void check_call(const PlanData& plan, Call call) {
  if (plan.call == call) return;
  constexpr std::array kCalls{"attention", "attend", "route"};
  constexpr std::array kPlanners{"fovea::plan", "plan_attend", "plan_route"};
  const auto wanted = static_cast<std::size_t>(call);
  fail("plan is from ", kPlanners.at(static_cast<std::size_t>(plan.call)), "; ", kCalls.at(wanted),
       " needs one from ", kPlanners.at(wanted));
}

/// Checks an output, or a part to be merged, against `like`, the tensor that `place` names.
Result check_result(const Outputs& result, int part, const Tensor& like, Layout layout,
                    const Place& place) {
  const Shape shape = check_output({"out", part}, result.out, like, layout, place);
  if (result.lse) check_lse({"lse", part}, *result.lse, shape, place);
  return {.out = view_of(result.out, layout), .lse = lse_view(result.lse)};
}

/// Strides were compared with the plan's already, so only the address can be at fault.
void check_still_in_place(const PlanData& plan, Name name, const View& view, const Shape& shape) {
  if (!plan.engine->reads_in_place(view, shape)) {
    fail(name, " is at address ", view.data, ", less aligned than the tensor that the plan was ",
         "made for; make a plan for these tensors");
  }
}

/// Checks what a call reads besides Q, V and the mask against its plan.
void check_keys_as_planned(const PlanData& plan, const Inputs& inputs) {
  check_as_planned(inputs.requests, plan.inputs.requests);
  check_as_planned(key_name(inputs), inputs.k, plan.inputs.k);
  check_as_planned({"kv_lengths"}, inputs.kv_lengths, plan.inputs.kv_lengths);
  check_as_planned({"gate"}, inputs.gate, plan.inputs.gate);
  check_as_planned({"fine_gate"}, inputs.fine_gate, plan.inputs.fine_gate);
  check_as_planned(inputs.pattern, plan.inputs.pattern);
}

void check_queries_as_planned(const PlanData& plan, const Inputs& inputs) {
  check_as_planned({"q"}, inputs.q, plan.inputs.q);
  check_as_planned({"mask"}, inputs.mask, plan.inputs.mask);
  check_as_planned({"sinks"}, inputs.sinks, plan.inputs.sinks);
}

/// The checks and arguments of every call that reads Q, once `memory` has its outputs.
AttendArgs check_queries(const PlanData& plan, const Inputs& inputs, Buffer workspace,
                         MemoryCheck& memory) {
  memory.writes({"workspace"}, used_bytes({"workspace"}, workspace, plan.workspace_bytes));
  memory.reads({"q"}, inputs.q);
  memory.reads({"mask"}, inputs.mask);
  memory.reads({"sinks"}, inputs.sinks);

  AttendArgs args;
  args.q = view_of(inputs.q, plan.layout);
  if (plan.problem.q_in_place)
    check_still_in_place(plan, {"q"}, args.q, query_tensor_shape(plan.problem));
  args.sinks = sinks_view(inputs.sinks);
  if (plan.problem.dense_mask) args.dense_mask = mask_view(inputs.mask);
  args.scratch = static_cast<std::byte*>(workspace.data) + plan.scratch_offset;
  return args;
}

/// The checks and arguments that `attention` and `attend` share.
AttendArgs check_attend(const PlanData& plan, const Inputs& inputs, const Outputs& outputs,
                        Buffer workspace, MemoryCheck& memory) {
  check_queries_as_planned(plan, inputs);
  const Sequences& sequences = plan.problem.sequences;
  const Result result = sequences.ragged() ? check_packed_result(outputs, inputs)
                                           : check_result(outputs, -1, inputs.q, plan.layout,
                                                          {inputs.q.device, {"q"}});
  if (sequences.kind != Sequences::Kind::kPaged && outputs.out.dtype != inputs.q.dtype &&
      outputs.out.dtype != DType::kFloat32) {
    fail<TypeError>("out has dtype ", outputs.out.dtype, "; expected float32 or that of q, ",
                    inputs.q.dtype);
  }
  memory.writes({"out"}, outputs.out);
  memory.writes({"lse"}, outputs.lse);
  AttendArgs args = check_queries(plan, inputs, workspace, memory);
  args.result = result;
  return args;
}

/// The checks and arguments that `attention` and `prepare` share.
PrepareArgs check_prepare(const KvFormat& format, const Inputs& inputs, Layout layout,
                          const MemoryCheck& memory) {
  memory.reads(key_name(inputs), inputs.k);
  memory.reads(value_name(inputs), inputs.v);
  memory.reads({"kv_lengths"}, inputs.kv_lengths);
  return {.k = view_of(inputs.k, layout),
          .v = view_of(inputs.v, layout),
          .key_mask = format.key_mask == KeyMask::kNone ? MaskView{} : mask_view(inputs.mask),
          .lengths = lengths_view(inputs.kv_lengths)};
}

/// Lets the kernel read the caller's K and V, if the plan says so.
void lend_keys(const PlanData& plan, const PrepareArgs& keys, AttendArgs& args) {
  if (!plan.problem.kv.in_place) return;
  const Shape shape = key_tensor_shape(plan.problem);
  check_still_in_place(plan, key_name(plan.inputs), keys.k, shape);
  if (plan.call != Call::kRoute) check_still_in_place(plan, value_name(plan.inputs), keys.v, shape);
  args.k = keys.k;
  args.v = keys.v;
}

/// The checks and arguments that sparse `attention` and `route` share.
SparseArgs check_sparse(const PlanData& plan, const Inputs& inputs, const MemoryCheck& memory,
                        Queue queue) {
  memory.reads({"gate"}, inputs.gate);
  memory.reads({"fine_gate"}, inputs.fine_gate);
  if (const auto& pattern = inputs.pattern) {
    memory.reads(blocks_name(*pattern), pattern->blocks);
    memory.reads({"indices"}, pattern->indices);
    memory.reads({"k_summary"}, pattern->k_summary);
    memory.reads({"v_summary"}, pattern->v_summary);
    check_device_pattern(*plan.engine, plan.problem, *pattern, queue);
  }
  return sparse_args(plan.problem, inputs, plan.layout);
}

void check_routes(const Tensor& routes, Dims shape, const Place& place) {
  check_typed({"routes"}, routes, DType::kBool, place);
  if (!std::ranges::equal(shape_of(routes), shape)) {
    fail("routes has shape ", shape_of(routes),
         "; expected [batch, heads, query blocks, key blocks] = ", shape);
  }
  if (is_empty(routes)) return;
  std::int64_t stride = 1;
  for (int axis = routes.rank - 1; axis >= 0; stride *= shape[axis--]) {
    if (shape[axis] > 1 && routes.strides[axis] != stride) {
      fail("routes has strides ", strides_of(routes), "; it must be contiguous");
    }
  }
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

}  // namespace

void attention(const Plan& plan, const Inputs& inputs, const Outputs& outputs, Buffer workspace,
               Stream stream) {
  const PlanData& data = plan.data();
  check_call(data, Call::kAttention);
  const KvFormat& format = data.problem.kv;
  check_keys_as_planned(data, inputs);
  check_as_planned(value_name(inputs), inputs.v, data.inputs.v);
  if (outputs.lse && (inputs.gate || inputs.fine_gate)) {
    fail(inputs.gate ? "gate" : "fine_gate", " is given with return_lse, but a gated output is no ",
         "softmax and has no LSE; leave out one of the two");
  }
  MemoryCheck memory;
  AttendArgs attend_args = check_attend(data, inputs, outputs, workspace, memory);
  if (!has_rows(query_tensor_shape(data.problem))) return;

  PrepareArgs prepare_args = check_prepare(format, inputs, data.layout, memory);
  lend_keys(data, prepare_args, attend_args);
  const Queue queue{inputs.q.device, stream};
  if (inputs.requests) {
    add_requests(*inputs.requests, data.problem.sequences, memory, prepare_args, attend_args);
    check_device_requests(*data.engine, data.problem, *inputs.requests, inputs.kv_lengths, queue);
  } else {
    check_device_lengths(*data.engine, format, prepare_args.lengths, queue);
  }
  SparseArgs sparse;
  if (is_sparse(data.problem)) {
    sparse = check_sparse(data, inputs, memory, queue);
  } else {
    attend_args.prepared = prepare_args.prepared = workspace.data;
  }
  for (std::int64_t head = 0; head < data.problem.q.heads; head += data.pass.q.heads) {
    if (head > 0) advance(data.pass, prepare_args, attend_args, sparse);
    if (is_sparse(data.problem)) {
      data.engine->attend_sparse(data.pass, data.kernel, prepare_args, attend_args, sparse, queue);
    } else {
      data.engine->prepare(data.pass.kv, prepare_args, queue);
      data.engine->attend(data.pass, data.kernel, attend_args, queue);
    }
  }
}

void route(const Plan& plan, const Inputs& inputs, const Tensor& routes, Buffer workspace,
           Stream stream) {
  const PlanData& data = plan.data();
  check_call(data, Call::kRoute);
  const Inputs used = route_inputs(inputs);
  check_keys_as_planned(data, used);
  check_queries_as_planned(data, used);
  check_routes(routes, route_shape(plan), {used.q.device, {"q"}});
  MemoryCheck memory;
  memory.writes({"routes"}, routes);
  AttendArgs attend_args = check_queries(data, used, workspace, memory);
  if (is_empty(routes)) return;

  PrepareArgs keys = check_prepare(data.problem.kv, used, data.layout, memory);
  keys.v.data = nullptr;
  lend_keys(data, keys, attend_args);
  const Queue queue{used.q.device, stream};
  check_device_lengths(*data.engine, data.problem.kv, keys.lengths, queue);
  SparseArgs sparse = check_sparse(data, used, memory, queue);
  sparse.routes = static_cast<std::uint8_t*>(routes.data);
  data.engine->attend_sparse(data.problem, data.kernel, keys, attend_args, sparse, queue);
}

void prepare(const KvFormat& format, const Inputs& inputs, Layout layout, Buffer prepared,
             Stream stream) {
  const KvFormat given = check_prepare_inputs(inputs, layout);
  const Engine& engine = engine_for(format, inputs.k.device);
  check_fits_format(inputs, layout, given, format);
  MemoryCheck memory;
  memory.writes({"prepared"}, used_bytes({"prepared"}, prepared, format.bytes));
  memory.reads({"mask"}, inputs.mask);
  PrepareArgs args = check_prepare(format, inputs, layout, memory);
  args.prepared = prepared.data;
  args.write_header = true;

  const Queue queue{inputs.k.device, stream};
  check_device_lengths(engine, format, args.lengths, queue);
  engine.prepare(format, args, queue);
}

void attend(const Plan& plan, const Inputs& inputs, Buffer prepared, const Outputs& outputs,
            Buffer workspace, Stream stream) {
  const PlanData& data = plan.data();
  check_call(data, Call::kAttend);
  MemoryCheck memory;
  AttendArgs args = check_attend(data, inputs, outputs, workspace, memory);
  memory.reads({"prepared"}, used_bytes({"prepared"}, prepared, data.problem.kv.bytes));
  if (!has_rows(data.problem.q)) return;
  args.prepared = prepared.data;
  args.check_header = true;

  const Queue queue{inputs.q.device, stream};
  check_device_header(*data.engine, data.problem.kv, prepared.data, queue);
  data.engine->attend(data.problem, data.kernel, args, queue);
}

void finish(std::span<const Outputs> parts, const Outputs& outputs, Layout layout, Stream stream) {
  if (parts.empty() || parts.size() > kMaxParts) {
    fail("parts has ", parts.size(), " entries; expected 1 to ", kMaxParts);
  }
  const Tensor& first = parts.front().out;
  const Place place{first.device, {"out", 0}};
  const Shape shape = check_activation(place.owner, first, layout, place);
  const Result merged = check_result(outputs, -1, first, layout, place);
  MemoryCheck memory;
  memory.writes({"out"}, outputs.out);
  memory.writes({"lse"}, outputs.lse);

  std::vector<Result> results;
  results.reserve(parts.size());
  for (const Outputs& part : parts) {
    const int index = static_cast<int>(results.size());
    if (!part.lse) fail(Name{"lse", index}, " is missing; every part needs its LSE");
    results.push_back(check_result(part, index, first, layout, place));
    memory.reads({"out", index}, part.out);
    memory.reads({"lse", index}, part.lse);
  }
  const Engine& engine = engine_for(Backend::kAuto, place.device);
  if (has_rows(shape)) engine.finish(results, shape, merged, {place.device, stream});
}

}  // namespace fovea

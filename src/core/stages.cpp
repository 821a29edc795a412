// The calls that queue work. Each checks what its plan could not know, then hands over to an
// engine.
#include <cstddef>
#include <vector>

#include "core/backends.hpp"
#include "core/device_checks.hpp"
#include "core/format.hpp"
#include "core/memory.hpp"
#include "core/messages.hpp"
#include "core/plan.hpp"
#include "core/tensors.hpp"
#include "fovea/attention.hpp"

namespace fovea {

using namespace detail;

namespace {

/// Checks an output, or a part to be merged, against `like`, the tensor that `place` names.
Result check_result(const Outputs& result, int part, const Tensor& like, Layout layout,
                    const Place& place) {
  const Name name{"out", part};
  const Shape shape = check_activation(name, result.out, layout, place);
  if (result.out.shape != like.shape) {
    fail(name, " has shape ", shape_of(result.out), "; it needs the shape of ", place.owner, ", ",
         shape_of(like));
  }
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

/// The checks and arguments that `attention` and `attend` share.
AttendArgs check_attend(const PlanData& plan, const Inputs& inputs, const Outputs& outputs,
                        Buffer workspace, MemoryCheck& memory) {
  check_as_planned({"q"}, inputs.q, plan.inputs.q);
  check_as_planned({"mask"}, inputs.mask, plan.inputs.mask);
  AttendArgs args;
  args.result = check_result(outputs, -1, inputs.q, plan.layout, {inputs.q.device, {"q"}});
  if (outputs.out.dtype != inputs.q.dtype && outputs.out.dtype != DType::kFloat32) {
    fail<TypeError>("out has dtype ", outputs.out.dtype, "; expected float32 or that of q, ",
                    inputs.q.dtype);
  }
  memory.writes({"out"}, outputs.out);
  memory.writes({"lse"}, outputs.lse);
  memory.writes({"workspace"}, used_bytes({"workspace"}, workspace, plan.workspace_bytes));
  memory.reads({"q"}, inputs.q);
  memory.reads({"mask"}, inputs.mask);

  args.q = view_of(inputs.q, plan.layout);
  if (plan.problem.q_in_place) check_still_in_place(plan, {"q"}, args.q, plan.problem.q);
  if (plan.problem.dense_mask) args.dense_mask = mask_view(inputs.mask);
  args.scratch = static_cast<std::byte*>(workspace.data) + plan.scratch_offset;
  return args;
}

/// The checks and arguments that `attention` and `prepare` share.
PrepareArgs check_prepare(const KvFormat& format, const Inputs& inputs, Layout layout,
                          const MemoryCheck& memory) {
  memory.reads({"k"}, inputs.k);
  memory.reads({"v"}, inputs.v);
  memory.reads({"kv_lengths"}, inputs.kv_lengths);
  return {.k = view_of(inputs.k, layout),
          .v = view_of(inputs.v, layout),
          .key_mask = format.key_mask == KeyMask::kNone ? MaskView{} : mask_view(inputs.mask),
          .lengths = lengths_view(inputs.kv_lengths)};
}

void check_fits_format(const Inputs& inputs, Layout layout, const KvFormat& given,
                       const KvFormat& format) {
  const char* const mend = "; call plan_prepare with these tensors";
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
  if (!data.whole_call) fail("plan is from plan_attend; attention needs one from fovea::plan");
  const KvFormat& format = data.problem.kv;
  check_as_planned({"k"}, inputs.k, data.inputs.k);
  check_as_planned({"v"}, inputs.v, data.inputs.v);
  check_as_planned({"kv_lengths"}, inputs.kv_lengths, data.inputs.kv_lengths);
  MemoryCheck memory;
  AttendArgs attend_args = check_attend(data, inputs, outputs, workspace, memory);
  if (!has_rows(data.problem.q)) return;

  PrepareArgs prepare_args = check_prepare(format, inputs, data.layout, memory);
  attend_args.prepared = prepare_args.prepared = workspace.data;
  if (format.in_place) {
    check_still_in_place(data, {"k"}, prepare_args.k, shape_of(format));
    check_still_in_place(data, {"v"}, prepare_args.v, shape_of(format));
    attend_args.k = prepare_args.k;
    attend_args.v = prepare_args.v;
  }
  const Queue queue{inputs.q.device, stream};
  check_device_lengths(*data.engine, format, prepare_args.lengths, queue);
  data.engine->prepare(format, prepare_args, queue);
  data.engine->attend(data.problem, data.kernel, attend_args, queue);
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
  if (data.whole_call) fail("plan is from fovea::plan; attend needs one from plan_attend");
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

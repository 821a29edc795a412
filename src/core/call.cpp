#include "core/call.hpp"

#include <array>
#include <cstddef>

#include "core/check/memory.hpp"
#include "core/check/tensors.hpp"
#include "core/plan/requests.hpp"

namespace fovea::detail {

Name blocks_name(PatternFormat format) {
  switch (format) {
    case PatternFormat::kMask:
      return {"block_mask"};
    case PatternFormat::kBsr:
      return {"indptr"};
    case PatternFormat::kBits:
      return {"bits"};
  }
  return {"pattern"};
}

void check_as_planned(const Call& given, const Call& planned) {
  check_as_planned(given.inputs.requests, planned.inputs.requests);
  const auto &pattern = given.inputs.pattern, &planned_pattern = planned.inputs.pattern;
  check_presence({"pattern"}, pattern.has_value(), planned_pattern.has_value());
  if (pattern && planned_pattern && pattern->format != planned_pattern->format) {
    fail("pattern has another format than the plan was made for; make a plan for these tensors");
  }
  // With the same structs present, the two calls list the same tensors.
  std::array<const Tensor*, 32> expected;
  std::size_t i = 0;
  for_each_tensor(planned, [&](Argument, const Tensor* tensor) { expected.at(i++) = tensor; });
  i = 0;
  for_each_tensor(given, [&](Argument argument, const Tensor* tensor) {
    const Tensor* like = expected[i++];
    if (argument.role == Role::kWritten || (tensor == nullptr && like == nullptr)) return;
    check_presence(argument.name, tensor != nullptr, like != nullptr);
    check_as_planned(argument.name, *tensor, *like);
  });
}

void check_memory(const Call& call, Name name, const Tensor& buffer, const Tensor* prepared) {
  MemoryCheck memory;
  for_each_tensor(call, [&](Argument argument, const Tensor* tensor) {
    if (tensor != nullptr && argument.role == Role::kWritten) memory.writes(argument.name, *tensor);
  });
  memory.writes(name, buffer);
  for_each_tensor(call, [&](Argument argument, const Tensor* tensor) {
    if (tensor != nullptr && argument.role == Role::kRead) memory.reads(argument.name, *tensor);
  });
  if (prepared != nullptr) memory.reads({"prepared"}, *prepared);
}

Task task_of(const Call& call, const Problem& problem, const KernelChoice& kernel, void* prepared,
             void* scratch, Queue queue) {
  const Inputs& inputs = call.inputs;
  const auto view = [&](const Tensor& tensor) {
    return tensor.rank == 0 ? View{} : view_of(tensor, call.layout);
  };
  const auto optional_view = [&](const std::optional<Tensor>& tensor) {
    return tensor && !is_empty(*tensor) ? view(*tensor) : View{};
  };
  const bool in_place = problem.kv.in_place;
  const View k = view(inputs.k);
  const View v = view(inputs.v);
  const MaskView mask = mask_view(inputs.mask);
  Task task{.problem = problem,
            .kernel = kernel,
            .keys = {.k = k,
                     .v = v,
                     .sequences = problem.sequences,
                     .key_mask = problem.kv.key_mask != KeyMask::kNone ? mask : MaskView{},
                     .lengths = lengths_view(inputs.kv_lengths),
                     .prepared = prepared,
                     .write_header = call.stage == Stage::kPrepare},
            .args = {.q = view(inputs.q),
                     .k = in_place ? k : View{},
                     .v = in_place ? v : View{},
                     .dense_mask = problem.dense_mask ? mask : MaskView{},
                     .sinks = sinks_view(inputs.sinks),
                     .prepared = prepared,
                     .check_header = call.stage == Stage::kAttend,
                     .scratch = scratch,
                     .result = {.out = optional_view(call.out), .lse = lse_view(call.lse)}},
            .sparse = {.gate = optional_view(inputs.gate),
                       .fine_gate = optional_view(inputs.fine_gate),
                       .means = optional_view(call.means),
                       .counts = counts_view(call.counts)},
            .queue = queue};
  if (call.routes) task.sparse.routes = static_cast<std::uint8_t*>(call.routes->data);
  if (const auto& pattern = inputs.pattern) {
    task.sparse.pattern = pattern_view(*pattern, problem.q.heads);
    task.sparse.k_summary = optional_view(pattern->k_summary);
    task.sparse.v_summary = optional_view(pattern->v_summary);
  }
  if (inputs.requests) add_requests(*inputs.requests, task.keys, task.args);
  return task;
}

}  // namespace fovea::detail

#include "core/call.hpp"

#include <tuple>

#include "core/check/memory.hpp"

namespace fovea::detail {
namespace {

constexpr const char* kPlanAgain = "; make a plan for these tensors";

void check_presence(Name name, bool given, bool planned) {
  if (given != planned) {
    fail(name, given ? " is given" : " is missing", " but the plan was made ",
         given ? "without" : "with", " it", kPlanAgain);
  }
}

template <class Value>
void check_same(Name name, Value given, Value planned) {
  if (given != planned) {
    fail(name, " is ", given, " but the plan was made for ", planned,
         "; make a plan for this call");
  }
}

void check_same(Name name, const Scale& given, const Scale& planned) {
  if (given.index() == planned.index()) check_same(name, number_of(given), number_of(planned));
}

void check_same(Name name, const Tensor& given, const Tensor& planned) {
  const auto refuse = [name](const char* what, auto got, auto wanted) {
    fail(name, " has ", what, " ", got, " but the plan was made for ", wanted, kPlanAgain);
  };
  check_rank(name, given);
  if (given.dtype != planned.dtype) {
    fail<TypeError>(name, " has dtype ", given.dtype, " but the plan was made for ", planned.dtype,
                    kPlanAgain);
  }
  if (given.device != planned.device) refuse("device", given.device, planned.device);
  if (!std::ranges::equal(shape_of(given), shape_of(planned))) {
    refuse("shape", shape_of(given), shape_of(planned));
  }
  for (int axis = 0; axis < given.rank; ++axis) {
    if (stride_of(given, axis) != stride_of(planned, axis) && !is_empty(given)) {
      refuse("strides", strides_of(given), strides_of(planned));
    }
  }
}

/// Compares all but the tensors.
void check_same(const std::optional<Requests>& given, const std::optional<Requests>& planned) {
  check_presence({"requests"}, given.has_value(), planned.has_value());
  if (!given || !planned) return;
  check_same({"max_q_len"}, given->max_q_len, planned->max_q_len);
  check_same({"max_kv_len"}, given->max_kv_len, planned->max_kv_len);
  check_presence({"pages"}, given->pages.has_value(), planned->pages.has_value());
  if (!given->pages || !planned->pages) return;
  check_same({"k_scale"}, given->pages->k_scale, planned->pages->k_scale);
  check_same({"v_scale"}, given->pages->v_scale, planned->pages->v_scale);
  check_same({"fp8_output"}, given->pages->fp8_output, planned->pages->fp8_output);
  const auto &total = given->pages->total_kv_len, &planned_total = planned->pages->total_kv_len;
  check_presence({"total_kv_len"}, total.has_value(), planned_total.has_value());
  if (total && planned_total) check_same({"total_kv_len"}, *total, *planned_total);
}

MaskView mask_view(const std::optional<Tensor>& mask) {
  if (!mask) return {};
  return {.data = mask->data,
          .dtype = mask->dtype,
          .batch_stride = stride_of(*mask, mask->rank - 4),
          .head_stride = stride_of(*mask, mask->rank - 3),
          .query_stride = stride_of(*mask, mask->rank - 2),
          .key_stride = stride_of(*mask, mask->rank - 1)};
}

/// Of a tensor of one dimension, as a view that has only `data` and a `stride`.
template <class Vector>
Vector vector_view(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  return {static_cast<decltype(Vector::data)>(tensor->data), stride_of(*tensor, 0)};
}

CountsView counts_view(const std::optional<Tensor>& counts) {
  if (!counts) return {};
  return {static_cast<std::int32_t*>(counts->data), stride_of(*counts, 0), stride_of(*counts, 1)};
}

/// The first word of a call's route bits, if it has any, and the words to a batch entry.
std::pair<std::uint32_t*, std::int64_t> words_of(const std::optional<Tensor>& bits) {
  if (!bits || is_empty(*bits)) return {};
  return {static_cast<std::uint32_t*>(bits->data), stride_of(*bits, 0)};
}

const float* factor_of(const Scale& scale) {
  const Tensor* tensor = std::get_if<Tensor>(&scale);
  return tensor != nullptr ? static_cast<const float*>(tensor->data) : nullptr;
}

void add_requests(const Requests& requests, PrepareArgs& keys, AttendArgs& args) {
  args.q_offsets = vector_view<OffsetsView>(requests.cu_seqlens_q);
  keys.v_map = keys.k_map = {vector_view<OffsetsView>(requests.cu_seqlens_k)};
  if (const auto& pages = requests.pages) {
    const Tensor& table = pages->block_table;
    keys.v_map = keys.k_map = {.table = static_cast<const std::int32_t*>(table.data),
                               .request_stride = stride_of(table, 0),
                               .column_stride = stride_of(table, table.rank - 1),
                               .page_size = PageSize(static_cast<int>(keys.sequences.pool.tokens))};
    if (table.rank == 3 && !is_empty(table)) keys.v_map.table += table.strides[1];
    args.score_factor = factor_of(pages->k_scale);
    args.out_factor = factor_of(pages->v_scale);
  }
  args.k_map = keys.k_map;
  args.v_map = keys.v_map;
}

}  // namespace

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
  check_same(given.inputs.requests, planned.inputs.requests);
  const auto &pattern = given.inputs.pattern, &planned_pattern = planned.inputs.pattern;
  check_presence({"pattern"}, pattern.has_value(), planned_pattern.has_value());
  if (pattern && planned_pattern && pattern->format != planned_pattern->format) {
    fail("pattern has another format than the plan was made for", kPlanAgain);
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
    check_same(argument.name, *tensor, *like);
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
                     .lengths = vector_view<LengthsView>(inputs.kv_lengths),
                     .prepared = prepared,
                     .write_header = call.stage == Stage::kPrepare},
            .args = {.q = view(inputs.q),
                     .k = in_place ? k : View{},
                     .v = in_place ? v : View{},
                     .dense_mask = problem.dense_mask ? mask : MaskView{},
                     .sinks = vector_view<SinksView>(inputs.sinks),
                     .prepared = prepared,
                     .check_header = call.stage == Stage::kAttend,
                     .scratch = scratch,
                     .result = {.out = optional_view(call.out), .lse = lse_view(call.lse)}},
            .sparse = {.gate = optional_view(inputs.gate),
                       .fine_gate = optional_view(inputs.fine_gate),
                       .means = optional_view(call.means),
                       .counts = counts_view(call.counts)},
            .queue = queue};
  if (call.stage == Stage::kBackward) {
    task.args.result = {};
  } else {
    task.sparse.ungated = optional_view(call.ungated);
    std::tie(task.sparse.route_bits, task.sparse.route_batch_stride) = words_of(call.route_bits);
  }
  if (call.routes) task.sparse.routes = static_cast<std::uint8_t*>(call.routes->data);
  if (call.query_order && call.key_order) {
    task.sparse.query_order = static_cast<std::int32_t*>(call.query_order->data);
    task.sparse.key_order = static_cast<std::int32_t*>(call.key_order->data);
  }
  if (const auto& pattern = inputs.pattern) {
    task.sparse.pattern = pattern_view(*pattern, problem.q.heads);
    task.sparse.k_summary = optional_view(pattern->k_summary);
    task.sparse.v_summary = optional_view(pattern->v_summary);
  }
  if (inputs.requests) add_requests(*inputs.requests, task.keys, task.args);
  return task;
}

BackwardArgs backward_args(const Call& call) {
  if (!call.gradients) return {};
  const Gradients& gradients = *call.gradients;
  const auto view = [&](const std::optional<Tensor>& tensor) {
    return tensor ? view_of(*tensor, call.layout) : View{};
  };
  const auto [route_bits, route_batch_stride] = words_of(call.route_bits);
  return {.out = view(call.ungated ? call.ungated : call.out),
          .lse = lse_view(call.lse),
          .d_out = view(gradients.outputs.out),
          .d_lse = lse_view(gradients.outputs.lse),
          .route_bits = route_bits,
          .dq = view(gradients.inputs.q),
          .dk = view(gradients.inputs.k),
          .dv = view(gradients.inputs.v),
          .d_gate = view(gradients.inputs.gate),
          .d_fine_gate = view(gradients.inputs.fine_gate),
          .route_batch_stride = route_batch_stride};
}

}  // namespace fovea::detail

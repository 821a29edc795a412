// A call's tensors, listed once. Whatever must be done to each of them goes through
// `for_each_tensor`.
#pragma once

#include "core/check/tensors.hpp"
#include "core/engine.hpp"
#include "fovea/backward.hpp"

namespace fovea::detail {

/// The public function that is called.
enum class Stage : std::uint8_t {
  kAttention,
  kPrepare,
  kAttend,
  kRoute,
  kPool,
  kSelect,
  kBackward
};

struct Gradients {
  OutputGradients outputs;
  InputGradients inputs;
};

struct Call {
  Stage stage = Stage::kAttention;
  Layout layout = Layout::kNHD;
  /// Only those that the stage reads. A Q, K or V of no dimensions is absent.
  Inputs inputs{};
  /// The members of `Outputs`, which a backward pass reads.
  std::optional<Tensor> out{}, lse{}, route_bits{}, ungated{};
  std::optional<Tensor> routes{}, means{}, counts{}, query_order{}, key_order{};
  std::optional<Gradients> gradients{};
};

enum class Role : std::uint8_t { kRead, kWritten };

/// What a tensor is to its call.
struct Argument {
  Name name;
  /// The axis of heads, counted from the end, since leading axes may be left out; 0 for none.
  int head_axis = 0;
  Role role = Role::kRead;
};

/// Null unless the call is paged.
inline const Pages* pages_of(const Inputs& inputs) {
  return inputs.requests && inputs.requests->pages ? &*inputs.requests->pages : nullptr;
}

/// A scale that lies on the device is 1 to the host.
inline double number_of(const Scale& scale) {
  const double* number = std::get_if<double>(&scale);
  return number != nullptr ? *number : 1;
}

inline Place place_of(const Inputs& inputs) { return {inputs.q.device, {"q"}}; }

// What refusals call the tensors that have more than one name.
inline Name key_name(const Inputs& in) { return {pages_of(in) != nullptr ? "k_cache" : "k"}; }
inline Name value_name(const Inputs& in) { return {pages_of(in) != nullptr ? "v_cache" : "v"}; }
Name blocks_name(PatternFormat format);

/// Calls `visit(argument, pointer)` for each tensor of a `Call`, const or not.
/// The pointer is null if the tensor is absent. The structured bindings stop compiling when
/// a struct gains a member, so that a new tensor cannot be forgotten.
template <class C, class Visit>
void for_each_tensor(C& call, Visit visit) {
  const auto given = [](auto& optional) { return optional ? &*optional : nullptr; };
  const auto shaped = [](auto& tensor) { return tensor.rank != 0 ? &tensor : nullptr; };
  auto& [stage, layout, inputs, out, lse, route_bits, ungated, routes, means, counts, query_order,
         key_order, gradients] = call;
  auto& [q, k, v, mask, kv_lengths, gate, fine_gate, pattern, sinks, requests] = inputs;
  const int heads = layout == Layout::kHND ? 3 : 2;
  const int query_heads = requests ? 2 : heads;
  const Role result = stage == Stage::kBackward ? Role::kRead : Role::kWritten;

  if (gradients) {
    auto& [d_out, d_lse] = gradients->outputs;
    auto& [dq, dk, dv, d_gate, d_fine_gate] = gradients->inputs;
    visit({{"d_outputs.out"}, query_heads}, &d_out);
    visit({{"d_outputs.lse"}, 2}, given(d_lse));
    visit({{"d_inputs.q"}, query_heads, Role::kWritten}, &dq);
    visit({{"d_inputs.k"}, heads, Role::kWritten}, &dk);
    visit({{"d_inputs.v"}, heads, Role::kWritten}, &dv);
    visit({{"d_inputs.gate"}, heads, Role::kWritten}, given(d_gate));
    visit({{"d_inputs.fine_gate"}, heads, Role::kWritten}, given(d_fine_gate));
  }
  visit({{"out"}, query_heads, result}, given(out));
  visit({{"lse"}, 2, result}, given(lse));
  visit({{"routes"}, 3, result}, given(route_bits));
  visit({{"ungated"}, heads, result}, given(ungated));
  visit({{"routes"}, 3, Role::kWritten}, given(routes));
  visit({{"means"}, heads, Role::kWritten}, given(means));
  visit({{"counts"}, 0, Role::kWritten}, given(counts));
  visit({{"orders.queries"}, 2, Role::kWritten}, given(query_order));
  visit({{"orders.keys"}, 2, Role::kWritten}, given(key_order));
  visit({{"q"}, query_heads}, shaped(q));
  visit({stage == Stage::kPool ? Name{"x"} : key_name(inputs), heads}, shaped(k));
  visit({value_name(inputs), heads}, shaped(v));
  visit({{stage == Stage::kSelect ? "counts" : "mask"}, 3}, given(mask));
  visit({{"kv_lengths"}}, given(kv_lengths));
  visit({{"sinks"}, 1}, given(sinks));
  visit({{"gate"}, heads}, given(gate));
  visit({{"fine_gate"}, heads}, given(fine_gate));
  if (pattern) {
    auto& [format, blocks, indices, k_summary, v_summary] = *pattern;
    visit({blocks_name(format), format == PatternFormat::kBsr ? 2 : 3}, &blocks);
    visit({{"indices"}}, given(indices));
    visit({{"k_summary"}, heads}, given(k_summary));
    visit({{"v_summary"}, heads}, given(v_summary));
  }
  if (!requests) return;
  auto& [cu_seqlens_q, max_q_len, max_kv_len, cu_seqlens_k, pages] = *requests;
  visit({{"cu_seqlens_q"}}, &cu_seqlens_q);
  visit({{"cu_seqlens_k"}}, given(cu_seqlens_k));
  if (!pages) return;
  auto& [block_table, k_scale, v_scale, fp8_output, total_kv_len] = *pages;
  visit({{"block_table"}}, &block_table);
  visit({{"k_scale"}}, std::get_if<Tensor>(&k_scale));
  visit({{"v_scale"}}, std::get_if<Tensor>(&v_scale));
}

/// Checks that the inputs of two calls differ in nothing but their addresses.
void check_as_planned(const Call& given, const Call& planned);

/// Checks every address, and that the call writes over nothing that it uses. It also writes
/// `buffer`, which has that `name`, and reads `prepared` unless that is null.
void check_memory(const Call& call, Name name, const Tensor& buffer, const Tensor* prepared);

// The checks of FOVEA_CHECK=1, which wait for the device in order to look at its data. Without that
// variable, or while a stream is being captured, they do nothing.

/// Looks at the data that says where to read: lengths, offsets, page numbers and a pattern's rows.
void check_device_data(const Engine& engine, const Problem& problem, const Inputs& inputs,
                       Queue queue);
void check_device_header(const Engine& engine, const KvFormat& format, const void* prepared,
                         Queue queue);

/// What an engine needs of a call that has passed its checks.
Task task_of(const Call& call, const Problem& problem, const KernelChoice& kernel, void* prepared,
             void* scratch, Queue queue);
/// What a backward pass needs besides. Empty for any other call.
BackwardArgs backward_args(const Call& call);

}  // namespace fovea::detail

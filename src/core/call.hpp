// A call's tensors, listed once. Whatever must be done to each of them loops over `tensors_of`.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <variant>

#include "core/check/messages.hpp"
#include "core/engine.hpp"
#include "fovea/attention.hpp"

namespace fovea::detail {

/// The public function that is called.
enum class Stage : std::uint8_t { kAttention, kPrepare, kAttend, kRoute, kPool, kSelect };

struct Call {
  Stage stage = Stage::kAttention;
  Layout layout = Layout::kNHD;
  /// Only those that the stage reads. A Q, K or V of no dimensions is absent.
  Inputs inputs{};
  std::optional<Tensor> out{}, lse{}, routes{}, means{}, counts{}, query_order{}, key_order{};
};

enum class Role : std::uint8_t { kRead, kWritten };

/// One of the tensors that a call may have. `T` is `Tensor` or `const Tensor`.
template <class T>
struct Argument {
  Name name;
  /// Null if it is absent.
  T* tensor;
  /// The axis of heads, counted from the end, since leading axes may be left out; 0 for none.
  int head_axis = 0;
  Role role = Role::kRead;
};

// What refusals call the tensors that have more than one name.
Name key_name(const Inputs& inputs);
Name value_name(const Inputs& inputs);
Name blocks_name(PatternFormat format);

/// Every call has the same entries in the same order. The structured bindings stop compiling when
/// a struct gains a member, so that a new tensor cannot be forgotten.
template <class C>
  requires std::is_same_v<std::remove_const_t<C>, Call>
auto tensors_of(C& call) {
  using T = std::conditional_t<std::is_const_v<C>, const Tensor, Tensor>;
  const auto given = [](auto& optional) { return optional ? &*optional : nullptr; };
  const auto shaped = [](T& tensor) { return tensor.rank != 0 ? &tensor : nullptr; };

  auto& [stage, layout, inputs, out, lse, routes, means, counts, query_order, key_order] = call;
  auto& [q, k, v, mask, kv_lengths, gate, fine_gate, pattern, sinks, requests] = inputs;
  const int heads = layout == Layout::kHND ? 3 : 2;
  const int query_heads = requests ? 2 : heads;

  Argument<T> blocks{{"pattern"}, nullptr};
  std::array<T*, 3> of_pattern{};
  if (pattern) {
    auto& [format, table, indices, k_summary, v_summary] = *pattern;
    blocks = {blocks_name(format), &table, format == PatternFormat::kBsr ? 2 : 3};
    of_pattern = {given(indices), given(k_summary), given(v_summary)};
  }
  std::array<T*, 2> offsets{};
  std::array<T*, 3> of_pages{};
  if (requests) {
    auto& [cu_seqlens_q, max_q_len, max_kv_len, cu_seqlens_k, pages] = *requests;
    offsets = {&cu_seqlens_q, given(cu_seqlens_k)};
    if (pages) {
      auto& [block_table, k_scale, v_scale, fp8_output] = *pages;
      of_pages = {&block_table, std::get_if<Tensor>(&k_scale), std::get_if<Tensor>(&v_scale)};
    }
  }
  const auto [indices, k_summary, v_summary] = of_pattern;
  const auto [cu_seqlens_q, cu_seqlens_k] = offsets;
  const auto [block_table, k_scale, v_scale] = of_pages;

  return std::to_array<Argument<T>>({
      {{"out"}, given(out), query_heads, Role::kWritten},
      {{"lse"}, given(lse), 2, Role::kWritten},
      {{"routes"}, given(routes), 3, Role::kWritten},
      {{"means"}, given(means), heads, Role::kWritten},
      {{"counts"}, given(counts), 0, Role::kWritten},
      {{"orders.queries"}, given(query_order), 2, Role::kWritten},
      {{"orders.keys"}, given(key_order), 2, Role::kWritten},
      {{"q"}, shaped(q), query_heads},
      {stage == Stage::kPool ? Name{"x"} : key_name(inputs), shaped(k), heads},
      {value_name(inputs), shaped(v), heads},
      {{stage == Stage::kSelect ? "counts" : "mask"}, given(mask), 3},
      {{"kv_lengths"}, given(kv_lengths)},
      {{"sinks"}, given(sinks), 1},
      {{"gate"}, given(gate), heads},
      {{"fine_gate"}, given(fine_gate), heads},
      blocks,
      {{"indices"}, indices},
      {{"k_summary"}, k_summary, heads},
      {{"v_summary"}, v_summary, heads},
      {{"cu_seqlens_q"}, cu_seqlens_q},
      {{"cu_seqlens_k"}, cu_seqlens_k},
      {{"block_table"}, block_table},
      {{"k_scale"}, k_scale},
      {{"v_scale"}, v_scale},
  });
}

/// Checks that the inputs of two calls differ in nothing but their addresses.
void check_as_planned(const Call& given, const Call& planned);

/// Checks every address, and that the call writes over nothing that it uses. It writes `buffer`
/// too, and reads `prepared`.
void check_memory(const Call& call, Name name, const Tensor& buffer, const Tensor* prepared);

/// What an engine needs of a call that has passed its checks.
Task task_of(const Call& call, const Problem& problem, const KernelChoice& kernel, void* prepared,
             void* scratch, Queue queue);

}  // namespace fovea::detail

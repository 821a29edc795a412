// What a plan holds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/engine.hpp"
#include "core/plan/format.hpp"
#include "fovea/attention.hpp"

namespace fovea::detail {

constexpr bool has_rows(const Shape& q) { return q.batch > 0 && q.tokens > 0 && q.heads > 0; }

/// The shapes of the caller's Q and K. Packed rows have a result even if no request owns them.
constexpr Shape query_tensor_shape(const Problem& problem) {
  if (problem.sequences.kind == Sequences::Kind::kNone) return problem.q;
  return {1, problem.sequences.query_tokens, problem.q.heads, problem.q.head_dim};
}
constexpr Shape key_tensor_shape(const Problem& problem) {
  const Sequences& sequences = problem.sequences;
  return sequences.kind == Sequences::Kind::kNone ? shape_of(problem.kv) : sequences.pool;
}

/// The function that a plan is for.
enum class Call : std::uint8_t { kAttention, kAttend, kRoute };

struct PlanData {
  Call call = Call::kAttention;
  /// The tensors that were planned for, without their addresses.
  Inputs inputs;
  Layout layout = Layout::kNHD;
  Backend requested = Backend::kAuto;

  const Engine* engine = nullptr;
  Problem problem;
  /// What `kernel` computes at a time. Only `attention` may take several passes.
  Problem pass{};
  KernelChoice kernel;
  /// The workspace of dense `attention` starts with the prepared keys and values.
  std::size_t scratch_offset = 0;
  std::size_t workspace_bytes = 0;
};

constexpr bool is_sparse(const Problem& problem) {
  return problem.sparse.kind != Sparsity::Kind::kDense;
}

/// Without the gates and the summaries, and with K in place of V, whose checks it then passes.
Inputs route_inputs(Inputs inputs);

/// Checks K, V, a key mask and lengths, and returns the fields of a format that follow from them.
KvFormat check_prepare_inputs(const Inputs& inputs, Layout layout);

}  // namespace fovea::detail

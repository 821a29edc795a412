// What a plan holds, and the steps that the planning functions share.
#pragma once

#include "core/call.hpp"
#include "core/plan/format.hpp"
#include "fovea/blocks.hpp"

namespace fovea::detail {

constexpr bool has_rows(const Shape& q) { return q.batch > 0 && q.tokens > 0 && q.heads > 0; }

struct PlanData {
  /// The call that was planned for, without its outputs or its addresses.
  Call call;
  Backend requested = Backend::kAuto;
  const Engine* engine = nullptr;
  Problem problem;
  /// None if there is nothing to write. Only `attention` and `backward` may take several.
  int passes = 0;
  /// What `kernel` computes in each.
  Problem pass{};
  KernelChoice kernel{};
  /// The workspace starts with the prepared keys and values, unless the caller brings them.
  std::size_t scratch_offset = 0;
  std::size_t workspace_bytes = 0;
};

/// Checks a call that starts from the caller's Q, K and V, and says what it computes.
Problem check_call(const Call& call, const Options& options);
/// Finds the engine for such a problem, and records how that will read its tensors.
const Engine& fit_to_engine(Problem& problem, const Call& call, Backend requested);

/// Chooses the kernel, and lays out the workspace.
Plan make_plan(const Engine& engine, const Problem& problem, const Call& call, Backend requested,
               int passes);

/// Checks that a plan is for this function.
void check_stage(const PlanData& plan, Stage stage);

/// What a stage reads of its arguments. One that finds routes has K in place of V.
Inputs inputs_of(Stage stage, const Inputs& inputs);
Inputs inputs_of(const PoolInputs& inputs);
Inputs inputs_of(const SelectInputs& inputs);

/// Checks Q's type and shape against those of the `keys`.
void check_query(const Shape& q, DType dtype, Name keys, const KvFormat& kv, Layout layout);

/// Checks K, V, a key mask and lengths, and returns the fields of a format that follow from them.
KvFormat check_prepare_inputs(const Inputs& inputs, Layout layout);

/// Checks the options that change scores or hide keys against `problem`, and records them there.
void plan_modifiers(Problem& problem, const Inputs& inputs, const Options& options);

/// Whether a query's position decides which keys it sees.
constexpr bool hides_by_position(const Problem& problem) {
  return problem.causal || problem.window != Window{};
}

/// Checks each tensor of a packed call, and starts its problem. It leaves `check_query` to do.
Problem check_requests(const Inputs& inputs, const Requests& requests, const Options& options);
/// Takes the scales that the host holds into `problem`, whose own scale has been set.
void fold_scales(const Pages& pages, Problem& problem);
/// Checks the output and the LSE of a packed call.
void check_packed_result(const Outputs& outputs, const Inputs& inputs);

}  // namespace fovea::detail

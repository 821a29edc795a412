// What a plan holds.
#pragma once

#include <cstddef>

#include "core/engine.hpp"
#include "fovea/attention.hpp"

namespace fovea::detail {

constexpr bool has_rows(const Shape& q) { return q.batch > 0 && q.tokens > 0 && q.heads > 0; }

struct PlanData {
  /// For `attention`; otherwise for `attend`.
  bool whole_call = false;
  /// The tensors that were planned for, without their addresses.
  Inputs inputs;
  Layout layout = Layout::kNHD;
  Backend requested = Backend::kAuto;

  const Engine* engine = nullptr;
  Problem problem;
  KernelChoice kernel;
  /// The workspace of a whole call starts with the prepared keys and values.
  std::size_t scratch_offset = 0;
  std::size_t workspace_bytes = 0;
};

/// Checks K, V, a key mask and lengths, and returns the fields of a format that follow from them.
KvFormat check_prepare_inputs(const Inputs& inputs, Layout layout);

}  // namespace fovea::detail

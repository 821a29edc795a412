// From the caller's packed requests and pages to what the backends get.
#pragma once

#include <optional>

#include "core/engine.hpp"
#include "fovea/attention.hpp"

namespace fovea::detail {

constexpr std::int64_t kLeastPageSize = 16, kLargestPageSize = 1024;

/// Checks each tensor of a packed call, and starts its problem. Q's heads are not compared with
/// K's.
Problem check_requests(const Inputs& inputs, const Requests& requests, const Options& options);

/// Takes the scales that the host holds into `problem`, whose own scale has been set.
void fold_scales(const Pages& pages, Problem& problem);

/// Compares all but the tensors.
void check_as_planned(const std::optional<Requests>& given, const std::optional<Requests>& planned);

/// Checks the output and the LSE of a packed call.
void check_packed_result(const Outputs& outputs, const Inputs& inputs);

/// Adds the views of `requests` to a call's arguments, which have their `sequences`.
void add_requests(const Requests& requests, PrepareArgs& keys, AttendArgs& args);

}  // namespace fovea::detail

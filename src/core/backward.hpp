// What an engine gets for a backward pass, beyond the `Task` of the forward one.
#pragma once

#include <cstdint>

#include "core/views.hpp"

namespace fovea::detail {

constexpr std::int64_t kMaxBackwardHeadDim = 128;

/// Every view has Q's type and any strides; those of `d_out` and `d_lse` may be 0. Null `data` is
/// absent, which only `d_lse`, the routes and the gates' gradients may be.
///
/// The engine writes every element of every gradient: zeros for hidden keys and for packed rows
/// outside any request, and NaN where bad device data gave the forward pass NaN. A row whose LSE is
/// -inf gets zeros and adds nothing, whatever its `d_out` and `d_lse` hold.
struct BackwardArgs {
  /// The result before any gates, and its LSE.
  View out;
  LseView lse;
  View d_out;
  LseView d_lse;
  /// As `SparseArgs::route_bits`, from the forward pass of the same engine.
  const std::uint32_t* route_bits = nullptr;
  View dq, dk, dv, d_gate, d_fine_gate;
  std::int64_t route_batch_stride = 0;
};

}  // namespace fovea::detail

// The list of Hopper kernels: a number format, times a head size, times a variant. Each format is
// compiled in a unit of its own, under units/.
#pragma once

#include "cuda/loop.hpp"

namespace fovea::cuda::sm90 {

struct Tiling {
  int head_dim;
  /// Computing warpgroups, of 64 queries each. Three hide the softmax best; two have the registers
  /// for a wide head or the general modifier; one follows routes of its own.
  int groups;
  /// Blocks of keys to a step.
  int blocks;
  /// Steps that shared memory holds.
  int stages;
  /// Whether the warpgroups enter their softmax one at a time.
  bool take_turns;

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool routed() const { return groups == 1; }
  /// Whether two thread blocks can share their loads.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool can_team() const { return groups == 3; }
  /// Thread blocks to a multiprocessor.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int residents() const { return routed() ? 2 : 1; }
};

/// Routes are bound by the L2 cache, so these keep as many loads in flight as shared memory holds.
constexpr Tiling routed_tiling(int head_dim, bool quantized) {
  return {.head_dim = head_dim,
          .groups = 1,
          .blocks = quantized ? 2 : 1,
          .stages = (quantized ? 256 : 384) / head_dim - (head_dim == 64 ? 1 : 0),
          .take_turns = false};
}

constexpr Tiling exact_tiling(int head_dim, Variant variant) {
  if (variant == Variant::kRouted) return routed_tiling(head_dim, false);
  const bool general = variant == Variant::kGeneral;
  const int wide_stages = head_dim > kMaxSlice ? 1 : 2;
  return {.head_dim = head_dim,
          .groups = head_dim >= 256 || general ? 2 : 3,
          .blocks = head_dim >= 256 ? 1 : 2,
          .stages = head_dim == 64 ? 4 : wide_stages,
          .take_turns = !general};
}

constexpr Tiling quantized_tiling(int head_dim, Variant variant) {
  if (variant == Variant::kRouted) return routed_tiling(head_dim, true);
  return {.head_dim = head_dim,
          .groups = head_dim == 256 || variant == Variant::kGeneral ? 2 : 3,
          .blocks = 2,
          .stages = head_dim == 256 ? 2 : 384 / head_dim,
          .take_turns = false};
}

constexpr Tiling mixed_tiling(int head_dim, Variant variant) {
  Tiling tiling = quantized_tiling(head_dim, variant);
  if (variant == Variant::kRouted) return tiling;
  if (head_dim == 128) tiling.groups = 2;
  tiling.take_turns = variant != Variant::kGeneral;
  return tiling;
}

template <DType Type>
void attend_exact(const Call& call);

template <QkFormat Kind>
void attend_quantized(const Call& call);

template <QkFormat Kind>
void attend_mixed(const Call& call);

}  // namespace fovea::cuda::sm90

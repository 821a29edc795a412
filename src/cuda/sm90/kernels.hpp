// The Hopper kernels: which there are, and how each is tiled.
#pragma once

#include "cuda/family.hpp"

namespace fovea::cuda::sm90 {

/// See `Family::widest_head`.
constexpr int widest_head(Numbers numbers, Variant variant) {
  switch (variant) {
    case Variant::kPlain:
      return kMaxSlice;
    case Variant::kGeneral:
      return is_exact(numbers) ? 2 * kMaxSlice : kMaxSlice;
    case Variant::kSkip:
    case Variant::kRouted:
      return kMaxSparseHeadDim;
  }
  return 0;
}

struct Tiling {
  int head_dim;
  /// Computing warpgroups, of 64 queries each. Three hide the softmax best; two have the registers
  /// for a wide head or the general modifier.
  int groups;
  /// Blocks of keys to a step.
  int blocks;
  /// Steps that shared memory holds.
  int stages;
  /// Whether the keys are walked along routes, and not as a range.
  bool routed = false;
  /// Whether thread blocks may share a tile's rows, and two of them their loads, as a cluster.
  bool clusters = false;
  /// Whether the warpgroups enter their softmax one at a time: a ping-pong schedule.
  bool take_turns = false;
  /// See `Kernel::gathers`.
  bool gathers = false;

  /// The routes whose union a thread block walks.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int sharers() const { return routed ? groups : 0; }
};

constexpr Tiling tiling_of(Kernel kernel) {
  const int head_dim = kernel.head_dim;
  const bool general = kernel.variant == Variant::kGeneral;
  const bool routed = kernel.variant == Variant::kRouted;
  Tiling tiling{.head_dim = head_dim,
                .groups = head_dim >= 256 || general || kernel.gathers ? 2 : 3,
                .blocks = 2,
                .stages = head_dim == 256 ? 2 : 384 / head_dim,
                .routed = routed,
                .take_turns = !general && !routed,
                .gathers = kernel.gathers};
  switch (kernel.numbers) {
    case Numbers::kBf16:
    case Numbers::kFp16:
      if (head_dim >= 256) tiling.blocks = 1;
      tiling.stages = head_dim == 64 ? 4 : (head_dim > kMaxSlice ? 1 : 2);
      // A deeper ring of shorter steps lets routes drift further apart.
      if (routed) tiling.blocks = 1, tiling.stages = 640 / head_dim;
      // The copies in flight take stages too. Beside a vote there is no room for more.
      if (kernel.gathers && general && head_dim <= 128) tiling.stages = 384 / head_dim;
      break;
    case Numbers::kInt8Fp8:
    case Numbers::kFp8Fp8:
      tiling.take_turns = false;
      break;
    case Numbers::kInt8Fp16:
    case Numbers::kFp8Fp16:
      if (head_dim == 128) tiling.groups = 2;
      break;
  }
  tiling.clusters = tiling.groups == 3 && !routed;
  return tiling;
}

/// Each format is compiled in a unit of its own, from launch.cu.
template <Numbers N>
void attend_in(Kernel kernel, const LoopInput& in);

/// Runs the backward loop, from backward/launch.cu.
void sweep(const cuda::backward::Sweep& sweep, const KvFormat& format, Stream stream);

}  // namespace fovea::cuda::sm90

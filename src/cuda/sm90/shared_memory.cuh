// What the loading warps hand to the computing warpgroups, and the barriers between them.
#pragma once

#include <array>

#include "cuda/sm90/barrier.cuh"
#include "cuda/sm90/params.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fovea::cuda::sm90 {

/// What a warpgroup does next.
struct Job {
  static constexpr int kNone = -1;

  Tile tile;
  int steps;
  bool valid;
};

template <class Format>
struct SharedMemory {
  static constexpr Tiling kTiling = Format::kTiling;

  alignas(1024) std::uint8_t queries[kTiling.groups][Format::kQueryBytes];
  alignas(1024) std::uint8_t keys[kTiling.stages][Format::kKeyBytes];
  alignas(1024) std::uint8_t values[kTiling.stages][Format::kValueBytes];
  /// Part of the keys' slot.
  Format::StepNotes notes[kTiling.stages];
  /// Two, because the next job arrives with its queries while this one's rows are still stored.
  Job jobs[kTiling.groups][2];
  Slot query_slots[kTiling.groups];
  Slot key_slots[kTiling.stages];
  Slot value_slots[kTiling.stages];
  /// Values that the loader must still clear land on this, instead of on their slot's `full`.
  Barrier values_landed;
  /// Two to a stage: the other member of a team has emptied its keys, and its values.
  std::array<Barrier, kTiling.can_team() ? 2 * kTiling.stages : 0> team_emptied;
  Format::GroupMemory of_group[kTiling.groups];

  FOVEA_INLINE void init() {
    for (Slot& slot : query_slots) slot.init(kGroupWarps);
    for (Slot& slot : key_slots) slot.init(kGroupWarps * kTiling.groups);
    for (Slot& slot : value_slots) slot.init(kGroupWarps * kTiling.groups);
    values_landed.init(1);
    for (Barrier& barrier : team_emptied) barrier.init(1);
    fence_async();
  }
};

}  // namespace fovea::cuda::sm90

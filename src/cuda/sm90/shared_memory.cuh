// What the loading warps hand to the computing warpgroups, and the barriers between them.
#pragma once

#include <array>

#include "cuda/sm90/format.cuh"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/ring.cuh"

namespace fovea::cuda::sm90 {

enum class Operand : std::uint8_t { kKeys, kValues };

/// What a warpgroup does next.
struct Job {
  static constexpr int kNone = -1;

  Tile tile;
  int steps;
  /// The tile's steps that follow the warpgroup's last, for which it only stands by.
  int steps_after : 31;
  bool valid : 1;
};

/// The number of the next routed tile, which every thread of the loading warps takes.
struct DealtTile {
  static constexpr int kReaders = 2 * kWarp + 1;

  Slot slot;
  unsigned number;
};

template <NumberFormat Format>
struct SharedMemory {
  using Source = Format::Source;
  static constexpr Tiling kTiling = Source::kTiling;

  alignas(1024) std::uint8_t queries[kTiling.groups][Source::kQueryBytes];
  alignas(1024) std::uint8_t keys[kTiling.stages][Source::kKeyBytes];
  alignas(1024) std::uint8_t values[kTiling.stages][Source::kValueBytes];
  /// Part of the keys' slot.
  Source::StepNotes notes[kTiling.stages];
  /// Two, because the next job arrives with its queries while this one's rows are still stored.
  /// Where the keys are gathered, each warp has one instead.
  Job jobs[kTiling.groups][kTiling.gathers ? kGroupWarps : 2];
  Slot query_slots[kTiling.groups];
  Slot key_slots[kTiling.stages];
  Slot value_slots[kTiling.stages];
  /// Values that the loader must still clear land on this, instead of on their slot's `full`.
  Barrier values_landed;
  /// Two to a stage: the other thread block of a cluster has emptied its keys, and its values.
  std::array<Barrier, kTiling.clusters ? 2 * kTiling.stages : 0> peer_emptied;
  [[no_unique_address]] std::array<DealtTile, kTiling.routed ? 1 : 0> dealt;
  Format::GroupMemory of_group[kTiling.groups];

  FOVEA_INLINE void init() {
    for (Slot& slot : query_slots) slot.init(kGroupWarps);
    constexpr int kWriters = kTiling.gathers ? kGroupWarps / 2 : 1;
    for (Slot& slot : key_slots) slot.init(kGroupWarps * kTiling.groups, kWriters);
    for (Slot& slot : value_slots) slot.init(kGroupWarps * kTiling.groups, kWriters);
    values_landed.init(1);
    for (Barrier& barrier : peer_emptied) barrier.init(1);
    for (DealtTile& tile : dealt) tile.slot.init(DealtTile::kReaders);
    fence_async();
  }
};

}  // namespace fovea::cuda::sm90

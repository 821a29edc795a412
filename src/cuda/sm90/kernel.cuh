// The Hopper attention loop, for every number format, key walk and score modifier.
//
// A thread block stays on its multiprocessor and works through tiles of queries. Each computing
// warpgroup owns 64 of a tile's rows and runs scores, softmax, values in turn: while one is in its
// softmax, the others keep the tensor cores busy. A last warpgroup only loads, with separate
// warps for each operand, and gives up its registers. docs/sm90.md has the timeline.
//
// Along routes each warpgroup wants keys of its own. The ring then carries the union of the routes,
// and a warpgroup lets the steps pass that are not its own.
#pragma once

#include "cuda/sm90/gatherer.cuh"
#include "cuda/sm90/loader.cuh"

namespace fovea::cuda::sm90 {

/// Lets one warpgroup at a time into its softmax, in a fixed order, which keeps them out of phase.
template <Tiling Tiles>
class Turns {
 public:
  FOVEA_INLINE explicit Turns(int group) : group_(group) {
    if (group == Tiles.groups - 1) pass();
  }
  /// Takes up the last pass, so that no barrier is left half full.
  FOVEA_INLINE ~Turns() {
    if (group_ == 0) take();
  }
  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;

  FOVEA_INLINE void take() const {
    if (Tiles.take_turns) sync_named<2 * kGroupThreads>(1 + group_);
  }
  /// Keeps the work on `scores` after the wait.
  FOVEA_INLINE void take(auto& scores) const {
    take();
    if (Tiles.take_turns) pin(scores);
  }
  FOVEA_INLINE void pass() const {
    const int next = group_ == Tiles.groups - 1 ? 0 : group_ + 1;
    if (Tiles.take_turns) arrive_named<2 * kGroupThreads>(1 + next);
  }

 private:
  int group_;
};

/// What a warpgroup with none of a tile's rows does instead: it only keeps in step.
template <class Format, Tiling Tiles>
FOVEA_INLINE void stand_by(SharedMemory<Format>& shared, const Turns<Tiles>& turns,
                           Cursor<Tiles.stages>& at, int steps) {
#pragma unroll 1
  for (; steps > 0; --steps, at.advance()) {
    shared.key_slots[at.stage].full.wait(at.lap);
    shared.key_slots[at.stage].empty.arrive_as_warp();
    turns.take();
    turns.pass();
    shared.value_slots[at.stage].full.wait(at.lap);
    shared.value_slots[at.stage].empty.arrive_as_warp();
  }
}

/// Lets other routes' steps pass, and returns the flags of the warpgroup's own next one.
template <class Format, int Stages>
FOVEA_INLINE unsigned await_own_keys(SharedMemory<Format>& shared, Cursor<Stages>& at, int group) {
#pragma unroll 1
  for (;; at.advance()) {
    shared.key_slots[at.stage].full.wait(at.lap);
    const unsigned flags = uniform(
        reinterpret_cast<const std::uint8_t*>(shared.notes[at.stage].own_flags.data())[group]);
    if (flags != kForeign) return flags;
    shared.key_slots[at.stage].empty.arrive_as_warp();
    shared.value_slots[at.stage].full.wait(at.lap);
    shared.value_slots[at.stage].empty.arrive_as_warp();
  }
}

template <NumberFormat Format, class Source = Format::Source>
FOVEA_INLINE const Job& await_job(const typename Source::P& p, SharedMemory<Format>& shared,
                                  int group, int round) {
  if constexpr (Source::kTiling.gathers) {
    return fetch_job(p, shared, group, round);
  } else {
    shared.query_slots[group].full.wait(round);
    return shared.jobs[group][round];
  }
}

template <NumberFormat Format, class Modifier, class Source = Format::Source>
FOVEA_INLINE void compute(const typename Source::P& p, SharedMemory<Format>& shared, int group) {
  constexpr Tiling kTiling = Source::kTiling;
  constexpr StepOrder kOrder = Format::kOrder;
  constexpr bool kUnmodified = std::is_same_v<Modifier, Unmodified>;
  // Releasing the keys before the weights are made would make the other kernels spill.
  constexpr bool kReleasesEarly = kUnmodified || (kTiling.groups == 2 && kTiling.head_dim <= 128);
  Slot& query_slot = shared.query_slots[group];
  const auto release_queries = [&](bool done) {
    if (!kTiling.gathers) query_slot.empty.arrive_as_warp(done);
  };
  const Turns<kTiling> turns(group);
  Cursor<kTiling.stages> at;
  // A job that the loader hands over needs only the round's parity.
#pragma unroll 1
  for (int round = 0;; round = kTiling.gathers ? round + 1 : round ^ 1) {
    const Job& job = await_job(p, shared, group, round);
    if (job.steps == Job::kNone) return;
    if (group * kBlock >= uniform(job.tile.rows)) {
      release_queries(true);
      stand_by(shared, turns, at, uniform(kTiling.routed ? job.steps_after : job.steps));
      continue;
    }
    if constexpr (Source::kInPlace) {
      Source::clear_other_queries(p, job.tile, group, shared.queries[group]);
    }
    const Modifier modifier(p.modifier, job.tile);
    Format rows(p, job.tile, job.steps, shared.of_group[group]);

    unsigned flags = job.steps == 0 ? kLastStep : 0;
    if (flags != 0) release_queries(true);
#pragma unroll 1
    for (; (flags & kLastStep) == 0; at.advance()) {
      typename Format::Scores scores;
      Format::preset(scores);
      if constexpr (kTiling.routed) {
        flags = await_own_keys(shared, at, group);
      } else {
        shared.key_slots[at.stage].full.wait(at.lap);
      }
      const auto& notes = shared.notes[at.stage];
      Slot& keys = shared.key_slots[at.stage];
      Slot& values = shared.value_slots[at.stage];
      Format::start_scores(scores, shared.queries[group], shared.keys[at.stage]);
      if (!kTiling.routed) flags = notes.step.flags;
      auto preview = rows.preview(flags, notes);
      if (kOrder.early_values) values.full.wait(at.lap);
      await_wgmma(scores);
      release_queries((flags & kLastStep) != 0);

      const auto release_keys = [&] { keys.empty.arrive_as_warp(); };
      const auto await_values = [&] {
        values.full.wait(at.lap);
        return shared.values[at.stage];
      };
      typename Format::Weights weights;
      if constexpr (kUnmodified && kOrder.own_softmax) {
        rows.softmax(weights, scores, preview, flags, notes, modifier, release_keys, await_values);
        pin(weights);
        rows.add_values(weights, shared.values[at.stage], flags);
      } else {
        if (!kOrder.late_turn) turns.take(scores);
        // Most steps need no mask, and fit under the reference as it is.
        bool skipped = false;
        if (Modifier::kSkips || modifier.changes(flags) || !rows.fits(scores, preview, flags)) {
          PerRow peak = rows.mask(scores, preview, flags, notes, modifier);
          skipped = modifier.skips(peak, notes.step);
          if constexpr (kOrder.sinks) {
            if (!skipped) rows.take_sinks(scores, preview, peak, notes, await_values);
          }
          if (!skipped) rows.make_room(peak, flags);
        }
        if (kReleasesEarly) release_keys();

        const auto move_to_values = [&] {
          turns.pass();
          if (!kReleasesEarly) release_keys();
          if (!kOrder.early_values) await_values();
        };
        if (kOrder.late_turn) turns.take(scores);
        if (skipped) {
          move_to_values();
        } else {
          rows.weigh(weights, scores, preview);
          pin(weights);
          move_to_values();
          rows.add_values(weights, shared.values[at.stage], flags);
        }
      }
      values.empty.arrive_as_warp();
      rows.end_step(flags);
    }
    rows.finish(Tile(job.tile), job.valid);
    if (kTiling.routed) stand_by(shared, turns, at, uniform(job.steps_after));
  }
}

/// What follows a tail may wait for the tail alone. One thread block sees to it that this is
/// enough, since each that waits holds its multiprocessor.
FOVEA_INLINE void outlast_launch_ahead(const Division& division) {
  const bool last = blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y;
  if (division.rows_after > 0 && last) await_previous_launch();
}

constexpr int threads_of(Tiling tiling) { return (tiling.groups + 1) * kGroupThreads; }

template <NumberFormat Format, KeyWalk Walk, class Modifier>
__global__ void __launch_bounds__(threads_of(Format::Source::kTiling), 1)
    attend_kernel(const __grid_constant__ typename Format::Source::P p) {
  constexpr Tiling kTiling = Format::Source::kTiling;
  constexpr int kGroups = kTiling.groups;
  // A multiprocessor has 512 registers for one thread of each of its warpgroups.
  constexpr int kGatheringRegisters = kTiling.head_dim <= 128 ? 88 : 56;
  constexpr int kLoadingRegisters =
      kTiling.gathers ? kGatheringRegisters : (kGroups == 2 ? 40 : 32);
  constexpr int kComputingRegisters = kGroups == 2 ? (504 - kLoadingRegisters) / 2 : 160;
  static_assert(kLoadingRegisters + kGroups * kComputingRegisters <= 512);
  // Of its 228 KiB of shared memory, the system takes one for each thread block.
  constexpr int kStaticBytes = detail::round_up(Modifier::kSharedBytes, 1024);
  static_assert(sizeof(SharedMemory<Format>) + kStaticBytes + 1024 <= 228 * 1024);

  if (!kTiling.routed && !kTiling.gathers && p.schedule.division.rows_before > 0) {
    admit_next_launch();
  }
  extern __shared__ __align__(1024) std::uint8_t memory[];
  // The compiler would otherwise work this address out anew in every step.
  const int address = uniform(static_cast<int>(shared_address(memory)));
  auto& shared = *static_cast<SharedMemory<Format>*>(__cvta_shared_to_generic(address));
  if (threadIdx.x == 0) shared.init();
  if (Cluster<kTiling>::exists()) {
    sync_cluster();
  } else {
    __syncthreads();
  }

  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarp);
  if (warp < kGroups * kGroupWarps) {
    raise_registers_to<kComputingRegisters>();
    compute<Format, Modifier>(p, shared, warp / kGroupWarps);
  } else {
    lower_registers_to<kLoadingRegisters>();
    const int role = warp % kGroupWarps;
    if constexpr (kTiling.gathers) {
      if (role < 2) return Gatherer<Format, Operand::kKeys>(p, shared, role).run();
      Gatherer<Format, Operand::kValues>(p, shared, role - 2).run();
    } else {
      if (role == 0) return Loader<Format, Walk, Modifier, Operand::kKeys>(p, shared).run();
      if (role == 2) return Loader<Format, Walk, Modifier, Operand::kValues>(p, shared).run();
      if (role == 1 && lane() == 0) load_queries<Format, Walk>(p, shared);
    }
    if constexpr (kTiling.routed) {
      if (role == 3) deal_tiles(p, shared);
    } else if constexpr (!kTiling.gathers) {
      if (role == 3) outlast_launch_ahead(p.schedule.division);
    }
  }
}

}  // namespace fovea::cuda::sm90

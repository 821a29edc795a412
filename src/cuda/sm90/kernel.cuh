// The Hopper attention loop, for every number format, key walk and score modifier.
//
// A thread block stays on its multiprocessor and works through tiles of queries. Each computing
// warpgroup owns 64 of a tile's rows and runs scores, softmax, values in turn: while one is in its
// softmax, the others keep the tensor cores busy. A last warpgroup only loads, with separate
// warps for keys and for queries, and gives up its registers. docs/sm90.md has the timeline.
//
// Along routes no two query blocks want the same keys. A thread block then has one computing
// warpgroup, and two thread blocks share a multiprocessor.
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
  Format::GroupMemory of_group[kTiling.groups];

  FOVEA_INLINE void init() {
    for (Slot& slot : query_slots) slot.init(kGroupWarps);
    for (Slot& slot : key_slots) slot.init(kGroupWarps * kTiling.groups);
    for (Slot& slot : value_slots) slot.init(kGroupWarps * kTiling.groups);
    values_landed.init(1);
    fence_async();
  }
};

/// Hands each warpgroup its jobs and their queries, as one thread.
template <class Format, KeyWalk Walk>
FOVEA_INLINE void load_queries(const typename Format::P& p, SharedMemory<Format>& shared) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    Job job{.steps = Job::kNone};
    if (p.schedule.has_tile(round)) {
      job.tile = p.schedule.tile(round);
      const Walk walk(p.walk, job.tile);
      job.steps = walk.steps();
      job.valid = walk.valid();
    }
#pragma unroll 1
    for (int group = 0; group < Format::kTiling.groups; ++group) {
      Slot& slot = shared.query_slots[group];
      slot.empty.wait((round & 1) ^ 1);
      shared.jobs[group][round & 1] = job;
      slot.full.arrive_expecting(job.steps > 0 ? Format::kQueryBytes : 0);
      if (job.steps > 0) Format::load_queries(p, job.tile, group, shared.queries[group], slot.full);
    }
    if (job.steps == Job::kNone) return;
  }
}

/// Zeroes the values of a step's dropped keys, as one warp.
template <class Format>
FOVEA_INLINE void clear_dropped(const Keys& keys, int batch, const typename Format::KeyStep& step,
                                std::uint8_t* values) {
#pragma unroll
  for (int i = 0; i < Format::kTiling.blocks; ++i) {
#pragma unroll 1
    for (int key = static_cast<int>(thread_index() % kWarp); key < kBlock; key += kWarp) {
      if (keys.role({.end = step.end}, batch, step.blocks[i] * kBlock + key) == KeyRole::kDropped) {
        Format::clear_value(values, i * kBlock + key);
      }
    }
  }
  fence_async();
}

/// One warp's part in filling the stages.
template <class Format, KeyWalk Walk>
class Loader {
 public:
  FOVEA_INLINE Loader(const Format::P& p, SharedMemory<Format>& shared) : p_(p), shared_(shared) {}

  template <bool WithKeys, bool WithValues>
  FOVEA_INLINE void run() {
#pragma unroll 1
    for (int round = 0; p_.schedule.has_tile(round); ++round) {
      const Tile tile = p_.schedule.tile(round);
      Walk walk(p_.walk, tile);
#pragma unroll 1
      for (int index = 0; index < walk.steps(); ++index, at_.advance()) {
        Step<kBlocks> step = walk.step(index);
        step.flags |= position_flags(index, walk.steps(), Format::window(p_));
        if constexpr (WithKeys) load_keys(tile, walk, step);
        if constexpr (WithValues) load_values(tile, step);
      }
    }
  }

 private:
  static constexpr int kBlocks = Walk::kBlocks;

  FOVEA_INLINE void load_keys(const Tile& tile, const Walk& walk, const Step<kBlocks>& step) {
    constexpr int kBiasBytes = kBlock * sizeof(float);
    const Keys& keys = p_.walk.keys;
    const bool proxies = of_proxies<Format::kTiling>(step);
    const bool biased = (step.flags & (kDrops | kBiased)) != 0 && !proxies;
    auto& notes = shared_.notes[at_.stage];
    Slot& slot = shared_.key_slots[at_.stage];
    std::uint8_t* to = shared_.keys[at_.stage];
    if constexpr (Format::kTiling.routed()) {
      if (proxies) {
        slot.empty.wait(at_.lap ^ 1);
        walk.write_proxy_biases(step, notes.bias);
        fence_async();
        __syncwarp();
      }
    }
    [[maybe_unused]] detail::KeyPlace box{};
    if constexpr (Format::kInPlace) box = Format::own_box(p_, p_.operands.k_map, tile, step);
    if (elected()) {
      slot.empty.wait(at_.lap ^ 1);
      notes.step = step;
      slot.full.arrive_expecting(Format::kKeyBytes + Format::kScaleBytes +
                                 (biased ? kBlocks * kBiasBytes : 0));
      Format::load_keys(p_, tile, step, to, notes, slot.full);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float* bias = keys.block_bias(tile.batch, min(step.blocks[i], keys.blocks - 1));
        if (biased) slot.full.copy(notes.bias + i * kBlock, bias, kBiasBytes);
      }
    }
    __syncwarp();
    if constexpr (Format::kInPlace) Format::load_key_box(p_, tile, box, to, slot.full);
  }

  FOVEA_INLINE void load_values(const Tile& tile, const Step<kBlocks>& step) {
    Slot& slot = shared_.value_slots[at_.stage];
    std::uint8_t* to = shared_.values[at_.stage];
    const auto start = [&](Barrier& landed) {
      if (elected()) {
        slot.empty.wait(at_.lap ^ 1);
        landed.arrive_expecting(Format::kValueBytes);
        Format::load_values(p_, tile, step, to, landed);
      }
      __syncwarp();
    };
    if constexpr (Format::kInPlace) {
      const detail::KeyPlace box = Format::own_box(p_, p_.operands.v_map, tile, step);
      const bool clear = Format::loads_dropped(p_, step);
      Barrier& landed = clear ? shared_.values_landed : slot.full;
      start(landed);
      Format::load_value_box(p_, tile, box, to, landed);
      if (clear) {
        landed.wait(clearings_++ & 1);
        clear_dropped<Format>(p_.walk.keys, tile.batch, step, to);
        slot.full.arrive_as_warp();
      }
    } else {
      start(slot.full);
    }
  }

  const Format::P& p_;
  SharedMemory<Format>& shared_;
  Cursor<Format::kTiling.stages> at_;
  unsigned clearings_ = 0;
};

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
    if (Tiles.take_turns) asm volatile("bar.sync %0, 256;" ::"r"(1 + group_) : "memory");
  }
  FOVEA_INLINE void pass() const {
    const int next = group_ == Tiles.groups - 1 ? 0 : group_ + 1;
    if (Tiles.take_turns) asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

 private:
  int group_;
};

/// What a warpgroup with none of a tile's rows does instead: it only keeps in step.
template <class Format, int Stages>
FOVEA_INLINE void stand_by(SharedMemory<Format>& shared, const Turns<Format::kTiling>& turns,
                           Cursor<Stages>& at, int steps) {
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

template <class Format, class Modifier>
FOVEA_INLINE void compute(const typename Format::P& p, SharedMemory<Format>& shared, int group) {
  Slot& query_slot = shared.query_slots[group];
  const Turns<Format::kTiling> turns(group);
  Cursor<Format::kTiling.stages> at;
#pragma unroll 1
  for (unsigned parity = 0;; parity ^= 1) {
    query_slot.full.wait(parity);
    const Job& job = shared.jobs[group][parity];
    if (job.steps == Job::kNone) return;
    if (!Format::kTiling.routed() && group * kBlock >= uniform(job.tile.rows)) {
      query_slot.empty.arrive_as_warp();
      stand_by(shared, turns, at, uniform(job.steps));
      continue;
    }
    if constexpr (Format::kInPlace) {
      Format::clear_other_queries(p, job.tile, group, shared.queries[group]);
    }
    const Modifier modifier(p.modifier, job.tile);
    Format rows(p, job.tile, shared.of_group[group]);

    unsigned flags = job.steps == 0 ? kLastStep : 0;
    if (flags != 0) query_slot.empty.arrive_as_warp();
#pragma unroll 1
    for (; (flags & kLastStep) == 0; at.advance()) {
      typename Format::Scores scores;
      const auto& notes = shared.notes[at.stage];

      shared.key_slots[at.stage].full.wait(at.lap);
      Format::start_scores(scores, shared.queries[group], shared.keys[at.stage]);
      flags = notes.step.flags;
      auto preview = rows.preview(flags, notes);
      await(scores);
      if ((flags & kLastStep) != 0) query_slot.empty.arrive_as_warp();

      const auto move_to_values = [&] {
        turns.pass();
        shared.key_slots[at.stage].empty.arrive_as_warp();
        shared.value_slots[at.stage].full.wait(at.lap);
      };
      turns.take();
      pin(scores);
      const PerRow peak = rows.mask(scores, preview, flags, notes, modifier);
      if (modifier.skips(peak, notes.step)) {
        move_to_values();
        rows.skip_step(flags);
      } else {
        typename Format::Weights weights;
        rows.weigh(weights, scores, preview, peak, flags);
        pin(weights);
        move_to_values();
        rows.add_values(weights, shared.values[at.stage], flags);
      }
      shared.value_slots[at.stage].empty.arrive_as_warp();
      rows.end_step(flags);
    }
    rows.finish(Tile(job.tile), job.valid);
  }
}

template <class Format>
constexpr int kThreads = (Format::kTiling.groups + 1) * kGroupThreads;

template <class Format, KeyWalk Walk, class Modifier>
__global__ void __launch_bounds__(kThreads<Format>, Format::kTiling.residents())
    attend_kernel(const __grid_constant__ typename Format::P p) {
  constexpr int kGroups = Format::kTiling.groups;
  // The 512 registers that a multiprocessor has for one thread of each warpgroup.
  constexpr int kLoadingRegisters = std::array{56, 40, 32}[kGroups - 1];
  constexpr int kComputingRegisters = std::array{200, 232, 160}[kGroups - 1];
  // Of its 228 KiB of shared memory, the system takes one for each thread block.
  static_assert((sizeof(SharedMemory<Format>) + 1024) * Format::kTiling.residents() <= 228 * 1024);

  extern __shared__ __align__(1024) std::uint8_t memory[];
  auto& shared = *reinterpret_cast<SharedMemory<Format>*>(memory);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();

  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarp);
  if (warp < kGroups * kGroupWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kComputingRegisters));
    compute<Format, Modifier>(p, shared, warp / kGroupWarps);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLoadingRegisters));
    // Looking up pages and clearing values is too much for one warp's registers.
    Loader<Format, Walk> loader(p, shared);
    const int role = warp % kGroupWarps;
    if (role == 0) return loader.template run<true, !Format::kInPlace>();
    if (role == 2 && Format::kInPlace) return loader.template run<false, true>();
    if (role == 1 && lane() == 0) load_queries<Format, Walk>(p, shared);
  }
}

}  // namespace fovea::cuda::sm90

// The loading warps of the Hopper loop: one each for queries, keys and values. A lone warp issues
// an instruction about every eight cycles, so one could not keep up with both keys and values.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/dealer.cuh"

namespace fovea::cuda::sm90 {

/// Hands each warpgroup its jobs and their queries, as one thread.
template <NumberFormat Format, KeyWalk Walk, class Source = Format::Source>
FOVEA_INLINE void load_queries(const typename Source::P& p, SharedMemory<Format>& shared) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    Job job{.steps = Job::kNone};
    const bool more = next_tile(p.schedule, shared, round, job.tile);
    if (more && !Source::kTiling.routed) {
      const Walk walk(p.walk, job.tile);
      job.steps = walk.steps();
      job.valid = walk.valid();
      if (Source::kTiling.clusters)
        p.schedule.keep_own_rows(blockIdx.x, scheduled(round), job.tile);
    }
#pragma unroll 1
    for (int group = 0; group < Source::kTiling.groups; ++group) {
      if constexpr (Source::kTiling.routed) {
        if (more) {
          const Itinerary& itinerary = Walk::itinerary(p.walk, job.tile);
          const int steps = itinerary.own_steps[group];
          job = {job.tile, max(steps, 0), itinerary.steps_after[group], steps >= 0};
        }
      }
      Slot& slot = shared.query_slots[group];
      slot.empty.wait((round & 1) ^ 1);
      shared.jobs[group][round & 1] = job;
      slot.full.arrive_expecting(job.steps > 0 ? Source::kQueryBytes : 0);
      if (job.steps > 0) Source::load_queries(p, job.tile, group, shared.queries[group], slot.full);
    }
    if (!more) return;
  }
}

/// Zeroes the values of a step's dropped keys, as one warp.
template <OperandSource Source>
FOVEA_INLINE void clear_dropped(const Keys& keys, int batch, const typename Source::KeyStep& step,
                                std::uint8_t* values) {
#pragma unroll
  for (int i = 0; i < Source::kTiling.blocks; ++i) {
#pragma unroll 1
    for (int key = static_cast<int>(thread_index() % kWarp); key < kBlock; key += kWarp) {
      if (keys.role({.end = step.end}, batch, step.blocks[i] * kBlock + key) == KeyRole::kDropped) {
        Source::clear_value(values, i * kBlock + key);
      }
    }
  }
  fence_async();
}

/// Fills the stages with one operand, as one warp.
template <NumberFormat Format, KeyWalk Walk, class Modifier, Operand Own>
class Loader {
  using Source = Format::Source;

 public:
  FOVEA_INLINE Loader(const Source::P& p, SharedMemory<Format>& shared) : p_(p), shared_(shared) {}

  FOVEA_INLINE void run() {
    Tile tile;
#pragma unroll 1
    for (int round = 0; next_tile(p_.schedule, shared_, round, tile); ++round) {
      Walk walk(p_.walk, tile);
      const auto placed = Source::place(p_, tile);
      // Only the keys' notes hold the flags of stretches, and an itinerary has them ready.
      const int stretch = Own == Operand::kKeys && !kRouted ? Format::stretch(p_, tile) : 1;
#pragma unroll 1
      for (int index = 0; index < walk.steps(); ++index, at_.advance()) {
        Step<kBlocks> step = walk.step(index);
        if constexpr (!kRouted) step.flags |= position_flags(index, walk.steps(), stretch);
        if constexpr (Own == Operand::kKeys) {
          load_keys(placed, walk, step);
        } else {
          load_values(placed, step);
        }
      }
    }
    // Neither thread block may leave while its copies are on their way to the other.
    if (Pair::exists()) sync_cluster();
  }

 private:
  static constexpr int kBlocks = Walk::kBlocks;
  static constexpr bool kRouted = Source::kTiling.routed;
  using Pair = Cluster<Source::kTiling>;

  FOVEA_INLINE void await_peer() {
    if (Pair::exists())
      Pair::meet(shared_.peer_emptied[2 * at_.stage + static_cast<int>(Own)], at_.lap);
  }

  FOVEA_INLINE void load_keys(const Source::Placed& tile, const Walk& walk, Step<kBlocks> step) {
    constexpr int kBiasBytes = kBlock * sizeof(float);
    // Beside rows of ones, a dropped key has no weight, and needs no mask of its own.
    if (Source::kOnesBytes > 0 && !Modifier::kActive && (step.flags & (kBiased | kCut)) == 0) {
      step.flags &= ~kDrops;
    }
    const bool proxies = of_proxies<kRouted>(step);
    const bool biased = (step.flags & (kDrops | kBiased)) != 0;
    auto& notes = shared_.notes[at_.stage];
    Slot& slot = shared_.key_slots[at_.stage];
    std::uint8_t* to = shared_.keys[at_.stage];
    [[maybe_unused]] detail::KeyPlace box{};
    if constexpr (Source::kInPlace) box = Source::own_box(p_, p_.operands.k_map, tile, step);
    if (elected()) {
      slot.empty.wait(at_.lap ^ 1);
      // The warpgroups read the scales and biases with ordinary loads, and TMA overwrites them.
      if (!Source::kInPlace || biased) fence_async();
      notes.step = step;
      if constexpr (kRouted) notes.own_flags[0] = walk.own_flags();
      slot.full.arrive_expecting(Source::kKeyBytes +
                                 kBlocks * (Source::scale_bytes(p_) + (biased ? kBiasBytes : 0) +
                                            (proxies ? sizeof(HiddenProxies) : 0)));
      await_peer();
      Source::load_keys(p_, tile, step, to, notes, slot.full);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float* bias = p_.walk.biases(tile, proxies, step.blocks[i]);
        if (biased) copy_bulk(notes.bias + i * kBlock, bias, kBiasBytes, slot.full);
      }
      if constexpr (kRouted) {
        if (proxies) copy_bulk(&notes.hidden, walk.hidden(step), sizeof(notes.hidden), slot.full);
      }
    }
    __syncwarp();
    if constexpr (Source::kInPlace) Source::load_key_box(p_, tile, box, to, slot.full);
  }

  FOVEA_INLINE void load_values(const Source::Placed& tile, const Step<kBlocks>& step) {
    Slot& slot = shared_.value_slots[at_.stage];
    std::uint8_t* to = shared_.values[at_.stage];
    const auto start = [&](Barrier& landed, int bytes, auto... options) {
      if (elected()) {
        slot.empty.wait(at_.lap ^ 1);
        landed.arrive_expecting(bytes);
        await_peer();
        Source::load_values(p_, tile, step, to, landed, options...);
      }
      __syncwarp();
    };
    if constexpr (Source::kInPlace) {
      const detail::KeyPlace box = Source::own_box(p_, p_.operands.v_map, tile, step);
      const bool clear = Source::loads_dropped(p_, step);
      Barrier& landed = clear ? shared_.values_landed : slot.full;
      start(landed, Source::kValueBytes);
      Source::load_value_box(p_, tile, box, to, landed);
      if (clear) {
        landed.wait(clearings_++ & 1);
        clear_dropped<Source>(p_.walk.keys, tile.batch, step, to);
        slot.full.arrive_as_warp();
      }
    } else if constexpr (Source::kOnesBytes > 0) {
      // Blocks that drop no key all end in the same ones, which a stage may still hold.
      const unsigned stage = 1U << at_.stage;
      const bool whole = (step.flags & kMaskFlags) == 0;
      const bool has_ones = whole && (stages_with_ones_ & stage) != 0;
      stages_with_ones_ = whole ? stages_with_ones_ | stage : stages_with_ones_ & ~stage;
      start(slot.full, Source::kValueBytes - (has_ones ? kBlocks * Source::kOnesBytes : 0),
            has_ones);
    } else {
      start(slot.full, Source::kValueBytes);
    }
  }

  const Source::P& p_;
  SharedMemory<Format>& shared_;
  Cursor<Source::kTiling.stages> at_;
  unsigned clearings_ = 0;
  unsigned stages_with_ones_ = 0;
};

}  // namespace fovea::cuda::sm90

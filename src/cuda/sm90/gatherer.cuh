// The loads of the gathering kernels. Two loading warps copy the keys and two the values, and each
// computing warp copies its own queries.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/dealer.cuh"

namespace fovea::cuda::sm90 {

/// Finds a computing warp's job, and returns once its warpgroup has its queries.
template <NumberFormat Format, class Source = Format::Source>
FOVEA_INLINE const Job& fetch_job(const typename Source::P& p, SharedMemory<Format>& shared,
                                  int group, int round) {
  // Lower numbers are the loop's turns.
  const auto sync_group = [&] { sync_named<kGroupThreads>(4 + group); };
  const int own = uniform(static_cast<int>(thread_index() / kWarp % kGroupWarps));
  Job job{.steps = Job::kNone};
  sync_group();
  if (next_tile(p.schedule, shared, round, job.tile)) {
    const RangeWalk<Source::kTiling.blocks> walk(p.walk, job.tile);
    const int heads = p.schedule.division.tile_heads;
    const int warp = group * kGroupWarps + own;
    const bool idle = group * kGroupWarps / heads * kWarpRows >= job.tile.rows;
    job = {as_seen_by(job.tile, heads, warp), walk.steps(), 0, walk.valid()};
    if (idle) {
      job.tile.rows = 0;
    } else {
      Source::load_queries(p, job.tile, warp, shared.queries[group] + own * kWarpRows * kRowBytes,
                           shared.of_group[group].units.data() + own * kWarpRows);
    }
  }
  if (lane() == 0) shared.jobs[group][own] = job;
  fence_async();
  sync_group();
  return shared.jobs[group][own];
}

/// Fills the stages with half of one operand's rows, as one warp. A step's copies are started some
/// steps before they are awaited, widened and handed over, also from one tile to the next.
template <NumberFormat Format, Operand Own>
class Gatherer {
  using Source = Format::Source;

 public:
  FOVEA_INLINE Gatherer(const Source::P& p, SharedMemory<Format>& shared, int half)
      : p_(p), shared_(shared), first_key_(half * kOwnKeys) {}

  FOVEA_INLINE void run() {
    Tile tile;
#pragma unroll 1
    for (int round = 0; next_tile(p_.schedule, shared_, round, tile); ++round) {
      const RangeWalk<kBlocks> walk(p_.walk, tile);
#pragma unroll 1
      for (int index = 0; index < walk.steps(); ++index, next_.advance()) {
        Step<kBlocks> step = walk.step(index);
        step.flags |= position_flags(index, walk.steps(), Format::stretch(p_, tile));
        load(tile, step);
      }
    }
    await_own_copies();
#pragma unroll 1
    while (in_flight_ > 0) hand_over();
  }

 private:
  static constexpr bool kOfKeys = Own == Operand::kKeys;
  static constexpr int kBlocks = Source::kTiling.blocks, kStages = Source::kTiling.stages;
  static constexpr int kPanels = kOfKeys ? Source::kPanels : Source::kValuePanels;
  /// A lane looks up one key of each block's worth of the step.
  static constexpr int kOwnKeys = kBlocks * kWarp;
  /// Another stage is being read, or is ready.
  static constexpr int kMostInFlight = std::max(kStages - 1, 1);

  FOVEA_INLINE void load(const Tile& tile, const Step<kBlocks>& step) {
    const View& view = kOfKeys ? p_.operands.k : p_.operands.v;
    const detail::KeyMap& map = kOfKeys ? p_.operands.k_map : p_.operands.v_map;
    const int first = step.blocks[0] * kBlock + first_key_ + lane();
    const bool biased = (step.flags & (kDrops | kBiased)) != 0;
    detail::KeyPlace places[kBlocks];
    float biases[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int token = first + i * kWarp;
      places[i] = map.place(tile.batch, min(token, step.end - 1));
      biases[i] = token < step.end ? 0 : -INFINITY;
      if (biased && token < step.end) biases[i] = p_.walk.keys.block_bias(tile.batch, 0)[token];
    }
    if (in_flight_ == kMostInFlight) {
      await_groups<kMostInFlight - 1>();
      hand_over();
    }

    const int channel = kOfKeys ? 0 : Source::first_channel(tile);
    const int element_bytes = Source::is_fp8(p_) ? 1 : 2;
    std::uintptr_t addresses[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const std::int64_t offset =
          view.offset(places[i].page, places[i].slot, tile.kv_head) + channel;
      // A dropped key's value may hold anything, so it is not read.
      addresses[i] = biases[i] == -INFINITY
                         ? 0
                         : reinterpret_cast<std::uintptr_t>(view.data) + element_bytes * offset;
    }
    slot(next_.stage).empty.wait(next_.lap ^ 1);
    if constexpr (kOfKeys) {
      auto& notes = shared_.notes[next_.stage];
      if (first_key_ + lane() == 0) notes.step = step;
#pragma unroll
      for (int i = 0; i < kBlocks && biased; ++i)
        notes.bias[first_key_ + i * kWarp + lane()] = biases[i];
    }
    const auto address = [&]<int Pass>() {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
      return reinterpret_cast<const void*>(
          __shfl_sync(kAllLanes, addresses[4 * Pass / kWarp], 4 * Pass % kWarp + lane() / 8));
    };
    const int channels = p_.store.head_dim - channel;
    if (Source::is_fp8(p_)) {
      Source::template copy_byte_rows<kOwnKeys, kPanels>(own_rows(next_.stage), address, channels);
    } else {
      Source::template copy_rows<kOwnKeys, kPanels>(own_rows(next_.stage), address, channels);
    }
    group_copies();
    ++in_flight_;
  }

  /// The oldest stage in flight, whose copies have landed.
  FOVEA_INLINE void hand_over() {
    const int stage = next_.stage - in_flight_ + (next_.stage < in_flight_ ? kStages : 0);
    if (Source::is_fp8(p_)) Source::template widen<kOwnKeys, kPanels>(own_rows(stage));
    fence_async();
    slot(stage).full.arrive_as_warp();
    --in_flight_;
  }

  [[nodiscard]] FOVEA_INLINE Slot& slot(int stage) const {
    return kOfKeys ? shared_.key_slots[stage] : shared_.value_slots[stage];
  }
  [[nodiscard]] FOVEA_INLINE std::uint8_t* own_rows(int stage) const {
    return (kOfKeys ? &shared_.keys[stage][0] : &shared_.values[stage][0]) + first_key_ * kRowBytes;
  }

  const Source::P& p_;
  SharedMemory<Format>& shared_;
  int first_key_;
  Cursor<kStages> next_;
  int in_flight_ = 0;
};

}  // namespace fovea::cuda::sm90

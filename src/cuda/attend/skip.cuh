// Skip-softmax: a score modifier that changes no score, but may leave a whole step out.
#pragma once

#include "cuda/attend/modifiers.cuh"

namespace fovea::cuda {

/// Four warps, which hold one block of queries, vote on each step.
class SkipVote {
 public:
  static constexpr bool kActive = false;
  static constexpr int kSharedBytes = 1024;
  static constexpr bool kSkips = true;
  static FOVEA_INLINE constexpr bool changes(unsigned /*flags*/) { return false; }

  FOVEA_INLINE SkipVote(const ModifierParams& p, const Tile& tile) : p_(p), tile_(tile) {
    const auto length = static_cast<float>(p.keys.span(tile.batch).length);
    const auto least = [&](int row) {
      return first_row() + 8 * row < tile.rows ? detail::kNoScore : INFINITY;
    };
    if (thread_index() % kWarp == 0)
      log_threshold() = fminf(0, log2f(p.skip_factor) - log2f(length));
    store({least(0), least(1)});
  }

  template <int Blocks>
  FOVEA_INLINE bool skips(const PerRow& peak, const Step<Blocks>& step) const {
    static_assert(Blocks * kBlock == detail::kSkipKeys);
    const float2 least = own_least();
    const float threshold = log_threshold();
    const float lead = max_or_nan(peak[0] - least.x, peak[1] - least.y);
    if (all_of_group(lead < 0)) return true;
    if (any_lane(lead > -threshold)) {
      store({fmaxf(least.x, quad_max(peak[0]) + threshold),
             fmaxf(least.y, quad_max(peak[1]) + threshold)});
    }
    if (p_.visited != nullptr) record(step.blocks[0], Blocks);
    return false;
  }

 private:
  static constexpr unsigned kVoters = 4 * kWarp;
  /// Lower numbers are the loop's own barriers.
  static constexpr unsigned kFirstBarrier = 8;

  static constexpr int kMostThreads = 3 * kVoters;

  /// This lives in shared memory, as the loop has no free register.
  struct Bars {
    /// The score that each of a thread's rows needs to keep a step: its best so far, plus the
    /// threshold. A row past the last query never reaches it. Four neighbouring lanes share one.
    float2 least[kMostThreads / 4];
    float log_thresholds[kMostThreads / kWarp];
  };
  static_assert(sizeof(Bars) <= kSharedBytes);

  static FOVEA_INLINE Bars& bars() {
    __shared__ Bars shared;
    return shared;
  }
  static FOVEA_INLINE float2& own_least() { return bars().least[thread_index() / 4]; }
  static FOVEA_INLINE float& log_threshold() {
    return bars().log_thresholds[thread_index() / kWarp];
  }

  static FOVEA_INLINE void store(float2 least) {
    __syncwarp();
    if (first_column() == 0) own_least() = least;
    __syncwarp();
  }

  static FOVEA_INLINE bool all_of_group(bool vote) {
    unsigned all = vote ? 1 : 0;
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %0, 0; bar.red.and.pred p, %1, %2, p;"
        " selp.u32 %0, 1, 0, p;}"
        : "+r"(all)
        : "r"(kFirstBarrier + thread_index() / kVoters), "n"(kVoters));
    // Tells the compiler that the lanes agree, or the whole loop would lose its uniform registers.
    return any_lane(all != 0);
  }

  FOVEA_INLINE void record(int first_block, int blocks) const {
    const int own = static_cast<int>(thread_index() % kVoters);
    const int query_block = (tile_.first_row + first_row()) / kBlock;
    if (own >= blocks || first_block + own >= p_.keys.blocks || query_block >= p_.query_blocks) {
      return;
    }
    const std::int64_t row = (tile_.batch * p_.heads + tile_.head) * p_.query_blocks + query_block;
    p_.visited[row * p_.keys.blocks + first_block + own] = 1;
  }

  const ModifierParams& p_;
  const Tile& tile_;
};

}  // namespace fovea::cuda

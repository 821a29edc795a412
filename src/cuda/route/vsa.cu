// VSA's router: each tile keeps the best tiles, and of equals the first.
#include "cuda/route/select.cuh"

namespace fovea::cuda {
namespace {

/// The floats in ascending order, from -inf at 0x007fffff to +inf at 0xff800000.
FOVEA_INLINE float float_of_rank(unsigned rank) {
  return __uint_as_float((rank & 0x80000000) != 0 ? rank ^ 0x80000000 : ~rank);
}

struct PickTop {
  static constexpr bool kNarrow = true;

  int wanted;

  /// Finds the score of the last tile to keep bit by bit.
  FOVEA_INLINE void operator()(const Scoring& p, const float* scores, const float* /*query*/,
                               int row) const {
    const int blocks = p.routes.key_blocks;
    const auto count = [&](auto holds) {
      int found = 0;
#pragma unroll 4
      for (int i = 4 * lane(); i < padded_score_row(blocks); i += 4 * kWarp) {
        const float4 four = *reinterpret_cast<const float4*>(scores + i);
        found += holds(four.x) + holds(four.y) + holds(four.z) + holds(four.w);
      }
      return static_cast<int>(__reduce_add_sync(kAllLanes, found));
    };
    unsigned rank = 0;
    int reached = 0;
    for (unsigned bit = 0x80000000; bit != 0 && reached != wanted; bit /= 2) {
      const float trial = float_of_rank(rank | bit);
      reached = count([&](float score) { return score >= trial ? 1 : 0; });
      if (reached >= wanted) rank |= bit;
    }
    const float least = fmaxf(float_of_rank(rank), -INFINITY);
    int ties = wanted - count([&](float score) { return score > least ? 1 : 0; });
    write_row(p.routes, row, [&](int block) {
      const unsigned equal = __ballot_sync(kAllLanes, scores[block] == least);
      const bool early = __popc(equal & ((1U << lane()) - 1)) < ties;
      ties -= __popc(equal);
      return scores[block] > least || (scores[block] == least && early);
    });
  }
};

}  // namespace

void find_routes(const detail::VsaRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream) {
  select_blocks(Scoring(work, task), PickTop{router.kept_tiles}, stream);
}

}  // namespace fovea::cuda

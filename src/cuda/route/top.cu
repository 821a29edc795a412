// The router of VSA and SLA: each block keeps the best blocks, and of equals the first.
#include <cfloat>

#include "cuda/route/select.cuh"
#include "cuda/route/top.cuh"

namespace fovea::cuda {
namespace {

/// For one region that holds every block.
struct PickTop {
  static constexpr bool kNarrow = true;

  int wanted;

  FOVEA_INLINE void operator()(const Scoring& p, const float* scores, const float* /*query*/,
                               int row) const {
    pick_top(p.routes, row, wanted,
             [=](int block) { return *reinterpret_cast<const float4*>(scores + block); });
  }
};

struct PickByRegion {
  static constexpr bool kNarrow = true;

  detail::TopRouter router;
  int first_query_block;

  FOVEA_INLINE void operator()(const Scoring& p, const float* scores, const float* /*query*/,
                               int row) const {
    const bool dense = first_query_block + row % p.routes.query_blocks < router.dense;
    int count = dense ? p.routes.key_blocks : router.dense;
    write_row(p.routes, row, [=](int block) { return block < count; });
    if (dense) return;
    // Other lanes add to the words that lane 0 has written.
    __syncwarp();
#pragma unroll 1
    for (int region = 0; region < router.region_count; ++region) {
      const int begin = router.begin(region);
      const int end = router.regions[region].end;
      // The region's worst block still ranks above all others.
      const auto own = [=](int block, float score) {
        return block >= begin && block < end ? fmaxf(score, -FLT_MAX) : -INFINITY;
      };
      find_top(
          p.routes, router.regions[region].kept,
          [=](int block) {
            const float4 four = *reinterpret_cast<const float4*>(scores + block);
            return float4{own(block, four.x), own(block + 1, four.y), own(block + 2, four.z),
                          own(block + 3, four.w)};
          },
          [&](int word, unsigned bits) { p.routes.row_bits(row)[word] |= bits; });
      count += router.regions[region].kept;
    }
    if (lane() == 0) p.routes.counts[row] = count;
  }
};

/// A thread block is one warp, and has one row of `routes`.
__global__ void __launch_bounds__(kWarp)
    spread_kernel(Routes chosen, Routes routes, int query_span, int key_span, SlotOrder order) {
  const auto row = static_cast<int>(blockIdx.x);
  const int own = row % routes.query_blocks;
  const std::uint32_t* bits =
      chosen.row_bits(row / routes.query_blocks * chosen.query_blocks + own / query_span);
  // A block's tokens lie at its front, and every head has the same order.
  const auto has_tokens = [&](int block) {
    return !order.exists() || order.tokens[block * kBlock] >= 0;
  };
  const int end = has_tokens(own) ? routes.key_blocks : 0;
  write_row(routes, row, [&](int block) {
    return block < end && Routes::has(bits, block / key_span) && has_tokens(block);
  });
}

}  // namespace

void find_routes(const detail::TopRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream) {
  const Scoring p(work, task);
  if (router.dense == 0 && router.region_count == 1) {
    return select_blocks(p, PickTop{router.regions[0].kept}, stream);
  }
  select_blocks(p, PickByRegion{router, task.problem.sparse.first_query_block}, stream);
}

void spread_routes(const RoutedWorkspace& work, cudaStream_t stream) {
  const detail::Problem& problem = work.slotted;
  const Routes& routes = work.routing.routes;
  launch(spread_kernel, problem.q.batch * problem.q.heads * routes.query_blocks, kWarp, 0, stream,
         work.chosen, routes, problem.sparse.query_block_size / kBlock,
         problem.sparse.key_block_size / kBlock, work.kv.keys.order);
}

}  // namespace fovea::cuda

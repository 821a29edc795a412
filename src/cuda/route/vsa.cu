// VSA's router: each tile keeps the best tiles, and of equals the first.
#include "cuda/route/select.cuh"
#include "cuda/route/top.cuh"

namespace fovea::cuda {
namespace {

struct PickTop {
  static constexpr bool kNarrow = true;

  int wanted;

  FOVEA_INLINE void operator()(const Scoring& p, const float* scores, const float* /*query*/,
                               int row) const {
    pick_top(p.routes, row, wanted,
             [=](int block) { return *reinterpret_cast<const float4*>(scores + block); });
  }
};

}  // namespace

void find_routes(const detail::VsaRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream) {
  select_blocks(Scoring(work, task), PickTop{router.kept_tiles}, stream);
}

}  // namespace fovea::cuda

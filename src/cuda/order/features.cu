// Projects every query and key on its head's features, on the tensor cores. This is the one pass
// over Q and K that ordering takes.
#include "cuda/order/clusters.hpp"
#include "cuda/prepare/source.cuh"
#include "cuda/ptx/mma.cuh"

namespace fovea::cuda {
namespace {

using detail::clusters::kFeatures;

constexpr int kWarps = 4;
constexpr int kWarpTokens = 128;

/// Four numbers as saturated bytes. NaN gives 0.
FOVEA_INLINE std::uint32_t pack_bytes(float a, float b, float c, float d) {
  const auto byte = [](float x) { return min(max(__float2int_rn(x), -127), 127) & 0xff; };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | static_cast<std::uint32_t>(byte(d)) << 24;
}

/// A lane reads 8 neighbouring channels of every 32, of tokens and projection alike. That permutes
/// the terms of each product, and so needs no shared memory.
template <class T, int D, int Side>
__global__ void __launch_bounds__(kWarps* kWarp)
    features_kernel(const __grid_constant__ Clusters p, Source source, float scale) {
  constexpr int kTiles = kFeatures / 8 + (Side == Clusters::kKeys ? 1 : 0);
  constexpr int kPieces = D / 32;
  const ClusterSide& side = p.sides[Side];
  const int parts = ceil_div(side.tokens, kWarpTokens);
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (warp >= p.batch * side.heads * parts) return;
  const GridPosition at(warp, parts, side.heads);
  const std::int64_t kv_head = at.flat_head / (side.heads / p.sides[Clusters::kKeys].heads);
  const std::int64_t first_row = (2 * kv_head + Side) * Clusters::kRows;
  const std::int64_t start = side.start_of(at.flat_head);
  const int channel = lane() % 4 * 8;

  Channels<8> projection[kTiles][kPieces];
  float4 terms[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const T* row = static_cast<const T*>(p.projections) + (first_row + 8 * tile + lane() / 4) * D;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      projection[tile][i] = *reinterpret_cast<const Channels<8>*>(row + 32 * i + channel);
    }
    terms[tile] = *reinterpret_cast<const float4*>(p.terms + first_row + 8 * tile + lane() % 4 * 2);
  }

  const int end = min((at.part + 1) * kWarpTokens, side.tokens);
  for (int slot = at.part * kWarpTokens + lane(); slot < end; slot += kWarp) {
    side.order[start + slot] = side.first_token(at.batch, slot);
  }
#pragma unroll 1
  for (int first = at.part * kWarpTokens; first < end; first += 16) {
    const auto token_of = [&](int row) { return first + lane() / 4 + 8 * row; };
    Channels<8> x[2 * kPieces];
    source.load<false>(x, at.batch, at.head, [&](int i) {
      return int2{token_of(i % 2) < end ? token_of(i % 2) : -1, i / 2 * 32 + channel};
    });
    float sums[kTiles][4] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        const std::uint32_t* upper = x[i / 2 * 2].pairs + i % 2 * 2;
        const std::uint32_t* lower = x[i / 2 * 2 + 1].pairs + i % 2 * 2;
        const std::uint32_t tokens[4] = {upper[0], lower[0], upper[1], lower[1]};
        mma<T>(sums[tile], tokens, projection[tile][i / 2].pairs + i % 2 * 2);
      }
      const float4 t = terms[tile];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[tile][i] = i % 2 == 0 ? fmaf(sums[tile][i], t.x, t.y) : fmaf(sums[tile][i], t.z, t.w);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (token_of(row) >= end) continue;
      const std::int64_t index = start + token_of(row);
      reinterpret_cast<std::uint32_t*>(side.features + index * kFeatures)[lane() % 4] = pack_bytes(
          sums[0][2 * row], sums[0][2 * row + 1], sums[1][2 * row], sums[1][2 * row + 1]);
      if (Side == Clusters::kKeys && lane() % 4 == 0)
        p.tilts[index] = scale * sums[kTiles - 1][2 * row];
    }
  }
}

}  // namespace

void project_tokens(const Clusters& clusters, const detail::Problem& problem, const View& q,
                    const View& k, cudaStream_t stream) {
  const auto project = [&](auto kernel, const View& view, const detail::Shape& shape) {
    const std::int64_t warps =
        shape.batch * shape.heads * ceil_div<std::int64_t>(shape.tokens, kWarpTokens);
    launch(kernel, ceil_div<std::int64_t>(warps, kWarps), kWarps * kWarp, 0, stream, clusters,
           Source(view, shape), problem.scale * detail::kLog2E);
  };
  with_sparse_type_and_head_dim(problem.kv, [&]<class T, int D>() {
    project(features_kernel<T, D, Clusters::kQueries>, q, problem.q);
    project(features_kernel<T, D, Clusters::kKeys>, k, shape_of(problem.kv));
  });
}

}  // namespace fovea::cuda

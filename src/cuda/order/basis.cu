// Finds the projections that give a key head's tokens their features, as one thread block.
//
// Keys should lie apart as (k - k')' Cq (k - k') says, where Cq is the queries' covariance. For any
// directions B, the projection W = Cq B / sqrt(B' Cq B) gives the part of that distance which the
// queries' variation along B explains. W then serves as the directions for the queries' projection,
// under the keys' covariance, and so on in turn: a subspace iteration towards the 16 leading
// singular directions of the score matrix, with no eigenproblem to solve.
#include "cuda/order/clusters.hpp"
#include "cuda/prepare/source.cuh"

namespace fovea::cuda {
namespace {

using namespace detail::clusters;

constexpr int kThreads = 512;

template <int D>
struct Matrices {
  /// Each side's projection, which is also the other side's directions B.
  alignas(16) float projections[2][D][kFeatures];
  /// The rows of B' C B, then those of C B.
  alignas(16) float products[kFeatures + D][kFeatures];
  float means[2][D];
  float pivots[kFeatures][kFeatures];
};

/// Fills the products, for the covariance of `side` and its projection as B.
template <int D>
FOVEA_INLINE void multiply(Matrices<D>& m, const float* covariance, int side) {
  const auto& directions = m.projections[side];
  const unsigned row = threadIdx.x % D;
  if (const unsigned first = threadIdx.x / D * 4; first < kFeatures) {
    const float lean = side == Clusters::kQueries ? kMeanQueryShare * m.means[side][row] : 0;
    float4 sum{};
#pragma unroll 32
    for (int c = 0; c < D; ++c) {
      const float x = fmaf(lean, m.means[side][c], __ldg(covariance + c * D + row));
      const float4 b = *reinterpret_cast<const float4*>(&directions[c][first]);
      sum = {fmaf(x, b.x, sum.x), fmaf(x, b.y, sum.y), fmaf(x, b.z, sum.z), fmaf(x, b.w, sum.w)};
    }
    *reinterpret_cast<float4*>(&m.products[kFeatures + row][first]) = sum;
  }
  __syncthreads();
  // Two neighbouring lanes share each entry.
  const unsigned i = threadIdx.x / 2 / kFeatures;
  const unsigned j = threadIdx.x / 2 % kFeatures;
  float sum = 0;
#pragma unroll 16
  for (unsigned c = threadIdx.x % 2; c < D; c += 2)
    sum += directions[c][i] * m.products[kFeatures + c][j];
  m.products[i][j] = sum + __shfl_xor_sync(kAllLanes, sum, 1);
  __syncthreads();
}

/// Cholesky's elimination of B' C B, carried on through C B, leaves the projection there. A thread
/// has one row.
template <int D>
FOVEA_INLINE void eliminate(Matrices<D>& m, float (&projection)[D][kFeatures]) {
  const unsigned own = min(threadIdx.x, kFeatures + D - 1);
  float row[kFeatures];
#pragma unroll
  for (int j = 0; j < kFeatures; ++j) row[j] = m.products[own][j];
#pragma unroll
  for (int j = 0; j < kFeatures; ++j) {
    if (own < kFeatures) m.pivots[j][own] = row[j];
    __syncthreads();
    const float pivot = fmaxf(m.pivots[j][j], 0) + kRidge * m.products[j][j];
    const float inverse = pivot > 0 ? rsqrtf(pivot) : 0;
    row[j] *= inverse;
#pragma unroll
    for (int later = j + 1; later < kFeatures; ++later)
      row[later] -= row[j] * inverse * m.pivots[j][later];
  }
  if (threadIdx.x == own && own >= kFeatures) {
#pragma unroll
    for (int j = 0; j < kFeatures; ++j) projection[own - kFeatures][j] = row[j];
  }
  __syncthreads();
}

template <class T, int D>
__global__ void __launch_bounds__(kThreads) basis_kernel(const __grid_constant__ Clusters p) {
  __shared__ Matrices<D> m;
  const std::int64_t first = 2 * std::int64_t{blockIdx.x};
  for (unsigned i = threadIdx.x; i < D * kFeatures; i += kThreads) {
    m.projections[Clusters::kQueries][i / kFeatures][i % kFeatures] = coin(i) ? 1 : -1;
  }
  if (threadIdx.x < 2 * D)
    m.means[threadIdx.x / D][threadIdx.x % D] = p.means[first * D + threadIdx.x];
  __syncthreads();
#pragma unroll 1
  for (int turn = 0; turn < 2 * kBasisRounds; ++turn) {
    const int side = turn % 2;
    multiply(m, p.covariances + (first + side) * D * D, side);
    eliminate(m, m.projections[1 - side]);
  }

  // The last B' C B holds the variances of the keys' features, which the queries' now share.
  float variance = 0;
  for (int j = 0; j < kFeatures; ++j) variance = fmaxf(variance, m.products[j][j]);
  const float step = kFeatureRange / 127 * sqrtf(variance);
  if (threadIdx.x == 0) p.steps[blockIdx.x] = step;
  for (unsigned i = threadIdx.x / kWarp; i < 2 * Clusters::kRows; i += kThreads / kWarp) {
    const unsigned side = i / Clusters::kRows;
    const unsigned row = i % Clusters::kRows;
    float offset = 0;
    for (int c = lane(); c < D; c += kWarp) {
      float x = row == kFeatures ? m.means[Clusters::kQueries][c] : 0;
      if (row < kFeatures) x = m.projections[side][c][row] / step;
      const auto rounded = static_cast<T>(x);
      static_cast<T*>(p.projections)[(first * Clusters::kRows + i) * D + c] = rounded;
      offset += static_cast<float>(rounded) * m.means[side][c];
    }
    p.offsets[first * Clusters::kRows + i] = warp_sum(offset);
  }
}

}  // namespace

void fit_basis(const Clusters& clusters, const KvFormat& format, cudaStream_t stream) {
  with_sparse_type_and_head_dim(format, [&]<class T, int D>() {
    launch(basis_kernel<T, D>, format.batch * format.heads, kThreads, 0, stream, clusters);
  });
}

}  // namespace fovea::cuda

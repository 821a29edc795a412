// Finds the projections that give a key head's tokens their features, as one thread block.
//
// Keys should lie apart as (k - k')' Cq (k - k') says, where Cq is the queries' covariance. For any
// directions B, the projection W = Cq B / sqrt(B' Cq B) gives the part of that distance which the
// queries' variation along B explains. W then serves as the directions for the queries' projection,
// under the keys' covariance, and so on in turn: a subspace iteration towards the 16 leading
// singular directions of the score matrix, with no eigenproblem to solve.
#include <mma.h>

#include "cuda/order/clusters.hpp"
#include "cuda/prepare/source.cuh"

namespace fovea::cuda {
namespace {

namespace wmma = nvcuda::wmma;
using namespace detail::clusters;

constexpr int kThreads = 256;

template <int D>
struct Matrices {
  /// Each side's projection, which is also the other side's directions B.
  alignas(32) float projections[2][D][kFeatures];
  /// The rows of B' C B, then those of C B.
  alignas(32) float products[kFeatures + D][kFeatures];
  float means[2][D];
  alignas(16) float pivots[kFeatures][kFeatures];
};

/// A warp's product a' b, of 16 columns of each, in TF32.
template <int D>
FOVEA_INLINE void multiply(float* product, const float* a, int stride, const float* b) {
  wmma::fragment<wmma::accumulator, 16, 16, 8, float> sum;
  wmma::fill_fragment(sum, 0);
#pragma unroll
  for (int c = 0; c < D; c += 8) {
    wmma::fragment<wmma::matrix_a, 16, 16, 8, wmma::precision::tf32, wmma::col_major> left;
    wmma::fragment<wmma::matrix_b, 16, 16, 8, wmma::precision::tf32, wmma::row_major> right;
    wmma::load_matrix_sync(left, a + c * stride, stride);
    wmma::load_matrix_sync(right, b + c * kFeatures, kFeatures);
    wmma::mma_sync(sum, left, right, sum);
  }
  wmma::store_matrix_sync(product, sum, kFeatures, wmma::mem_row_major);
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
    const float* directions = m.projections[side][0];
    if (const unsigned row = threadIdx.x / kWarp * 16; row < D) {
      multiply<D>(m.products[kFeatures + row], p.covariances + (first + side) * D * D + row, D,
                  directions);
    }
    __syncthreads();
    if (threadIdx.x < kWarp)
      multiply<D>(m.products[0], directions, kFeatures, m.products[kFeatures]);
    __syncthreads();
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
    const auto entry = [&](int c) {
      if (row < kFeatures) return m.projections[side][c][row] / step;
      return row == kFeatures ? m.means[Clusters::kQueries][c] : 0;
    };
    float largest = 0;
    for (int c = lane(); c < D; c += kWarp) largest = fmaxf(largest, fabsf(entry(c)));
    largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
    float of_mean = 0;
    for (int c = lane(); c < D; c += kWarp) {
      const auto rounded = static_cast<T>(largest > 0 ? entry(c) / largest : 0);
      static_cast<T*>(p.projections)[(first * Clusters::kRows + i) * D + c] = rounded;
      of_mean += static_cast<float>(rounded) * m.means[side][c];
    }
    p.terms[first * Clusters::kRows + i] = {largest, -largest * warp_sum(of_mean)};
  }
}

}  // namespace

void fit_basis(const Clusters& clusters, const KvFormat& format, cudaStream_t stream) {
  with_sparse_type_and_head_dim(format, [&]<class T, int D>() {
    launch(basis_kernel<T, D>, format.batch * format.heads, kThreads, 0, stream, clusters);
  });
}

}  // namespace fovea::cuda

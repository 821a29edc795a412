// The mean and covariance of a sample of a key head's queries or keys, as one thread block.
#include <mma.h>

#include "cuda/order/clusters.hpp"
#include "cuda/prepare/source.cuh"

namespace fovea::cuda {
namespace {

namespace wmma = nvcuda::wmma;
using detail::clusters::kSamples;

constexpr int kThreads = 512;
/// Samples that shared memory holds at a time.
constexpr int kHeld = 128;

struct Params {
  Clusters clusters;
  Source sources[2];
};

/// A thread's eight channels of every few samples.
template <class T, int D>
class Sampler {
 public:
  static constexpr int kRows = kThreads / (D / 8);

  FOVEA_INLINE Sampler(const Params& p, int side, int kv_head)
      : side_(p.clusters.sides[side]),
        source_(p.sources[side]),
        group_(side_.heads / p.clusters.sides[Clusters::kKeys].heads),
        batch_(kv_head * group_ / side_.heads),
        first_head_(kv_head * group_ % side_.heads),
        count_(min(side_.parts_of(batch_).clustered().size(), kSamples)) {
    const detail::Segment run = side_.parts_of(batch_).clustered();
    for (int i = static_cast<int>(threadIdx.x); i < kSamples; i += kThreads) {
      tokens()[i] = i < count_ ? side_.first_token(batch_, run.sample(i, count_)) : -1;
    }
    __syncthreads();
  }

  [[nodiscard]] FOVEA_INLINE int count() const { return count_; }
  static FOVEA_INLINE int row() { return static_cast<int>(threadIdx.x) / (D / 8); }
  static FOVEA_INLINE int channel() { return static_cast<int>(threadIdx.x) % (D / 8) * 8; }

  /// Reads the thread's share of the samples from `first`. Those past the last are zeros.
  template <int N>
  FOVEA_INLINE void load(Channels<8> (&rows)[N], int first) const {
    const auto sample = [&](int i) { return first + i * kRows + row(); };
    source_.load_heads(
        rows, batch_, [&](int i) { return first_head_ + (group_ == 1 ? 0 : sample(i) % group_); },
        [&](int i) { return int2{tokens()[sample(i)], channel()}; });
  }

  static FOVEA_INLINE float finite(const Channels<8>& row, int c) {
    const float x = row.get<T>(c);
    return fabsf(x) < INFINITY ? x : 0;
  }

 private:
  static FOVEA_INLINE int* tokens() {
    __shared__ int tokens[kSamples];
    return tokens;
  }

  const ClusterSide& side_;
  const Source& source_;
  int group_, batch_, first_head_, count_;
};

template <class T, int D>
__global__ void __launch_bounds__(kThreads) moments_kernel(const __grid_constant__ Params p) {
  using Samples = Sampler<T, D>;
  // Rows are padded against bank conflicts. Centred samples are bf16, whose range is fp32's.
  __shared__ union alignas(32) {
    float sums[Samples::kRows][D];
    __nv_bfloat16 centred[kHeld][D + 8];
  } shared;
  __shared__ float mean[D];
  const Samples samples(p, blockIdx.x % 2, blockIdx.x / 2);
  const float share = 1.0F / static_cast<float>(max(samples.count(), 1));
  const int channel = Samples::channel();

  float sums[8] = {};
  for (int first = 0; first < samples.count(); first += 16 * Samples::kRows) {
    Channels<8> rows[16];
    samples.load(rows, first);
#pragma unroll
    for (int i = 0; i < 16 * 8; ++i) sums[i % 8] += share * Samples::finite(rows[i / 8], i % 8);
  }
#pragma unroll
  for (int c = 0; c < 8; ++c) shared.sums[Samples::row()][channel + c] = sums[c];
  __syncthreads();
  if (threadIdx.x < D) {
    float sum = 0;
    for (const auto& row : shared.sums) sum += row[threadIdx.x];
    p.clusters.means[std::int64_t{blockIdx.x} * D + threadIdx.x] = mean[threadIdx.x] = sum;
  }

  // A warp has a square of 32 by 32 channels.
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int top = warp / (D / 32) * 32;
  const int left = warp % (D / 32) * 32;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> squares[4];
  for (auto& square : squares) wmma::fill_fragment(square, 0);
  Channels<8> rows[kHeld / Samples::kRows];
  samples.load(rows, 0);
  // One more row adds the mean query's share.
  const float mean_factor =
      blockIdx.x % 2 == Clusters::kQueries ? sqrtf(detail::clusters::kMeanQueryShare / share) : 0;
  for (int first = 0; first <= samples.count(); first += kHeld) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kHeld / Samples::kRows; ++i) {
      const int row = i * Samples::kRows + Samples::row();
      const auto centred = [&](int c) {
        const float of_mean = first + row == samples.count() ? mean_factor * mean[channel + c] : 0;
        return first + row < samples.count() ? Samples::finite(rows[i], c) - mean[channel + c]
                                             : of_mean;
      };
      Channels<8> packed;
#pragma unroll
      for (int c = 0; c < 8; c += 2)
        packed.pairs[c / 2] = pack_pair<__nv_bfloat16>(centred(c), centred(c + 1));
      *reinterpret_cast<Channels<8>*>(&shared.centred[row][channel]) = packed;
    }
    if (first + kHeld < samples.count()) samples.load(rows, first + kHeld);
    __syncthreads();
    for (int row = 0; row < kHeld && first + row <= samples.count() && top < D; row += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, __nv_bfloat16, wmma::col_major> a[2];
      wmma::fragment<wmma::matrix_b, 16, 16, 16, __nv_bfloat16, wmma::row_major> b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        wmma::load_matrix_sync(a[i], &shared.centred[row][top + 16 * i], D + 8);
        wmma::load_matrix_sync(b[i], &shared.centred[row][left + 16 * i], D + 8);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) wmma::mma_sync(squares[i], a[i / 2], b[i % 2], squares[i]);
    }
  }
  if (top >= D) return;
  float* covariance = p.clusters.covariances + std::int64_t{blockIdx.x} * D * D;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (float& x : squares[i].x) x *= share;
    wmma::store_matrix_sync(covariance + (top + i / 2 * 16) * D + left + i % 2 * 16, squares[i], D,
                            wmma::mem_row_major);
  }
}

}  // namespace

void sample_moments(const Clusters& clusters, const detail::Problem& problem, const View& q,
                    const View& k, cudaStream_t stream) {
  const Params params{clusters, {Source(q, problem.q), Source(k, shape_of(problem.kv))}};
  with_sparse_type_and_head_dim(problem.kv, [&]<class T, int D>() {
    launch(moments_kernel<T, D>, 2 * problem.kv.batch * problem.kv.heads, kThreads, 0, stream,
           params);
  });
}

}  // namespace fovea::cuda

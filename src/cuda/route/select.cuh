// What the routers by means share. A thread block scores some query blocks against every key block
// in fp32, and then each of its warps has the router's `Picker` pick from one row at a time.
#pragma once

#include "cuda/prepare/source.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {

constexpr int kRouterThreads = 256;

struct Scoring {
  /// The queries' have any type and strides; the keys' are an aligned copy.
  View q_means, k_means;
  Routes routes;
  float* scores;
  int batch, heads, heads_per_kv, head_dim;

  Scoring(const RoutedWorkspace& work, const detail::Task& task)
      : q_means(work.q_means.data != nullptr ? work.q_means : task.args.q),
        k_means(work.routing.k_means),
        routes(work.chosen),
        scores(work.scores),
        batch(static_cast<int>(task.problem.q.batch)),
        heads(static_cast<int>(task.problem.q.heads)),
        heads_per_kv(static_cast<int>(task.problem.q.heads / task.problem.kv.heads)),
        head_dim(static_cast<int>(task.problem.q.head_dim)) {}

  /// With their padding.
  [[nodiscard]] FOVEA_HOST_DEVICE int channels() const {
    return static_cast<int>(k_means.token_stride);
  }
};

/// The rows are padded, so that neighbours lie in different banks of shared memory.
using Queries = float[kRouterRows][kMaxSparseHeadDim + 4];

/// `x` rounded to 11 bits.
FOVEA_INLINE float leading_part(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
}

/// Reads `rows` mean queries, from `first` on, and pads them with zeros.
template <class T, bool Narrow>
FOVEA_INLINE void load_queries(const Scoring& p, int flat_head, int first, int rows,
                               Queries& queries) {
  const View& means = p.q_means;
  const int c = static_cast<int>(threadIdx.x) % kMaxSparseHeadDim;
  const std::int64_t origin =
      means.offset(flat_head / p.heads, first, flat_head % p.heads) + c * means.channel_stride;
  with_float_type(means.dtype, [&]<class Stored>(Stored) {
    const Stored* column = static_cast<const Stored*>(means.data) + origin;
#pragma unroll
    for (int start = 0; start < kRouterRows; start += kRouterThreads / kMaxSparseHeadDim) {
      const int row = start + static_cast<int>(threadIdx.x) / kMaxSparseHeadDim;
      const float mean =
          row < rows && c < p.head_dim ? static_cast<float>(column[row * means.token_stride]) : 0;
      queries[row][c] = Narrow ? static_cast<float>(static_cast<T>(mean)) : mean;
    }
  });
}

/// Adds the product of 16 keys and 8 queries over 32 channels, of which a lane has 8. `Narrow`
/// queries have the keys' 16 bits. Others enter TF32 products in two parts, which keeps 22 bits.
template <class T, bool Narrow>
FOVEA_INLINE void multiply(float (&sums)[4], const Channels<8>& upper, const Channels<8>& lower,
                           const float* query) {
#pragma unroll
  for (int i = 0; i < 4; i += Narrow ? 2 : 1) {
    const float* q = query + 2 * i;
    if constexpr (Narrow) {
      const std::uint32_t keys[4] = {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1],
                                     lower.pairs[i + 1]};
      const std::uint32_t queries[2] = {pack_pair<T>(q[0], q[1]), pack_pair<T>(q[2], q[3])};
      mma<T>(sums, keys, queries);
    } else {
      const float2 a = unpack_pair<T>(upper.pairs[i]);
      const float2 b = unpack_pair<T>(lower.pairs[i]);
      const float keys[4] = {a.x, b.x, a.y, b.y};
      const float high[2] = {leading_part(q[0]), leading_part(q[1])};
      const float low[2] = {q[0] - high[0], q[1] - high[1]};
      mma_tf32(sums, keys, low);
      mma_tf32(sums, keys, high);
    }
  }
}

/// A warp takes 32 keys at a time, and a lane 8 channels of four of them. Padding scores -inf.
template <class T, bool Narrow>
FOVEA_INLINE void score_blocks(const Scoring& p, const Queries& queries, const T* keys,
                               float* scores) {
  constexpr int kQueryTiles = kRouterRows / 8;
  const int blocks = p.routes.key_blocks;
  const int padded = padded_score_row(blocks);
  const int channels = p.channels();
  const int own = lane() / 4;
  for (int first = static_cast<int>(threadIdx.x) - lane(); first < padded;
       first += kRouterThreads) {
    float sums[kQueryTiles][2][4] = {};
#pragma unroll 2
    for (int start = 0; start < channels; start += 32) {
      const int channel = start + lane() % 4 * 8;
      Channels<8> k[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* key = keys + min(first + 8 * i + own, blocks - 1) * channels;
        if (channel < channels) k[i] = *reinterpret_cast<const Channels<8>*>(key + channel);
      }
#pragma unroll
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        const auto* q = static_cast<const float*>(
            __builtin_assume_aligned(&queries[8 * tile + own][channel], 16));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          multiply<T, Narrow>(sums[tile][half], k[2 * half], k[2 * half + 1], q);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kQueryTiles; ++i) {
      const int row = i / 8 * 8 + lane() % 4 * 2 + i % 2;
      const int block = first + i / 2 % 4 * 8 + own;
      // A NaN ranks first, so that it reaches the output.
      scores[row * padded + block] =
          block < blocks ? fminf(sums[i / 8][i / 4 % 2][i % 4], INFINITY) : -INFINITY;
    }
  }
}

/// Writes a row of the routes. The whole warp calls `chosen` for each 32 blocks in turn.
template <class Chosen>
FOVEA_INLINE void write_row(const Routes& routes, int row, Chosen chosen) {
  int count = 0;
#pragma unroll 4
  for (int word = 0; word < routes.words(); ++word) {
    const unsigned bits = __ballot_sync(kAllLanes, chosen(word * kWarp + lane()));
    count += __popc(bits);
    if (lane() == 0) routes.row_bits(row)[word] = bits;
  }
  if (lane() == 0) routes.counts[row] = count;
}

/// A whole warp calls `picker(p, scores, query, row)`, which ends in `write_row`. With
/// `Picker::kNarrow`, the queries' means are first rounded to the keys' type.
template <class T, class Picker>
__global__ void __launch_bounds__(kRouterThreads, 2)
    select_kernel(const __grid_constant__ Scoring p, const __grid_constant__ Picker picker) {
  __shared__ alignas(16) Queries queries;
  const int padded = padded_score_row(p.routes.key_blocks);
  const int groups = ceil_div(p.routes.query_blocks, kRouterRows);
  float* scores = p.scores + std::int64_t{blockIdx.x} * kRouterRows * padded;
  for (unsigned group = blockIdx.x; group < p.batch * p.heads * groups; group += gridDim.x) {
    const int flat_head = static_cast<int>(group / groups);
    const int first = static_cast<int>(group % groups) * kRouterRows;
    const int rows = min(kRouterRows, p.routes.query_blocks - first);
    load_queries<T, Picker::kNarrow>(p, flat_head, first, rows, queries);
    __syncthreads();
    const T* keys =
        static_cast<const T*>(p.k_means.data) + flat_head / p.heads_per_kv * p.k_means.head_stride;
    score_blocks<T, Picker::kNarrow>(p, queries, keys, scores);
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x) / kWarp; i < rows; i += kRouterThreads / kWarp) {
      picker(p, scores + i * padded, queries[i], flat_head * p.routes.query_blocks + first + i);
    }
    __syncthreads();
  }
}

template <class Picker>
void select_blocks(const Scoring& p, const Picker& picker, cudaStream_t stream) {
  with_input_type(p.k_means.dtype, [&]<class T>() {
    launch(select_kernel<T, Picker>, router_blocks(std::int64_t{p.batch} * p.heads, p.routes),
           kRouterThreads, 0, stream, p, picker);
  });
}

}  // namespace fovea::cuda

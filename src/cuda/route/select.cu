// The routers of VSA and SOL. A thread block scores some query blocks against every key block in
// fp32, and then each of its warps picks from one row of scores at a time.
#include "cuda/prepare/source.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

using detail::Sparsity;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;

struct Params {
  Sparsity sparse;
  View q_means, k_means;
  Routes routes;
  /// A block is empty if its proxy's bias is -inf.
  Keys proxies;
  float* scores;
  float* variances;
  int batch, heads, heads_per_kv;
  /// The softmax scale in log2 units.
  float scale;

  [[nodiscard]] FOVEA_INLINE int channels() const { return static_cast<int>(q_means.token_stride); }
  [[nodiscard]] FOVEA_INLINE bool holds_keys(int entry, int block) const {
    return proxies.block_bias(entry, 0)[block] >= 0;
  }
};

/// The rows are padded, so that neighbours lie in different banks of shared memory.
using Queries = float[kRouterRows][kMaxSparseHeadDim + 4];

FOVEA_INLINE float warp_sum(float value) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

/// Adds the product of 16 keys and 8 queries over 8 channels. It reads 11 bits of each number.
FOVEA_INLINE void multiply(float (&sums)[4], float4 keys, float2 queries) {
  const auto bits = [](float x) { return __float_as_uint(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bits(keys.x)), "r"(bits(keys.y)), "r"(bits(keys.z)), "r"(bits(keys.w)),
        "r"(bits(queries.x)), "r"(bits(queries.y)));
}

/// `x` rounded to 11 bits.
FOVEA_INLINE float leading_part(float x) {
  return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
}

/// A warp takes 32 keys at a time, and a lane 8 channels of four of them. The 16-bit keys enter
/// the products whole, and so do `Narrow` queries, such as VSA's. Others enter in two parts.
/// Padding scores -inf.
template <class T, bool Narrow>
FOVEA_INLINE void score_blocks(const Params& p, const Queries& queries, const T* keys,
                               float* scores) {
  constexpr int kQueryTiles = kRouterRows / 8;
  const int blocks = p.routes.key_blocks;
  const int padded = padded_score_row(blocks);
  const int channels = p.channels();
  const int own = lane() / 4;
  for (int first = static_cast<int>(threadIdx.x) - lane(); first < padded; first += kThreads) {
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
        for (int c = 0; c < 8; c += 2) {
          const float2 whole{q[c], q[c + 1]};
          const float2 high = Narrow ? whole : float2{leading_part(whole.x), leading_part(whole.y)};
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const float2 upper = unpack_pair<T>(k[2 * half].pairs[c / 2]);
            const float2 lower = unpack_pair<T>(k[2 * half + 1].pairs[c / 2]);
            const float4 four{upper.x, lower.x, upper.y, lower.y};
            if (!Narrow) multiply(sums[tile][half], four, {whole.x - high.x, whole.y - high.y});
            multiply(sums[tile][half], four, high);
          }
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

/// The floats in ascending order, from -inf at 0x007fffff to +inf at 0xff800000.
FOVEA_INLINE float float_of_rank(unsigned rank) {
  return __uint_as_float((rank & 0x80000000) != 0 ? rank ^ 0x80000000 : ~rank);
}

/// VSA keeps the best tiles, and of equals the first. It finds the last one's score bit by bit.
FOVEA_INLINE void pick_top(const Params& p, const float* scores, int row) {
  const int blocks = p.routes.key_blocks;
  const int wanted = p.sparse.kept_tiles;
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

/// SOL keeps the blocks above a threshold, and the band and sink. A NaN keeps them all.
FOVEA_INLINE void pick_above(const Params& p, const float* scores, const float* query, int row) {
  const int blocks = p.routes.key_blocks;
  const int flat_head = row / p.routes.query_blocks;
  const int batch = flat_head / p.heads;
  const auto sum_of = [&](auto term) {
    float sum = 0;
#pragma unroll 4
    for (int block = lane(); block < blocks; block += kWarp) {
      const float value = term(scores[block]);
      sum += p.holds_keys(batch, block) ? value : 0;
    }
    return warp_sum(sum);
  };
  const float count = sum_of([](float) { return 1.0F; });
  const float mean = sum_of([](float score) { return score; }) / count;
  float variance = 0;
  if (p.sparse.threshold == SolThreshold::kExact) {
    variance = sum_of([&](float score) { return (score - mean) * (score - mean); }) / count;
  } else {
    const float* of_channel = p.variances + std::int64_t{flat_head / p.heads_per_kv} * p.channels();
    for (int c = lane(); c < p.channels(); c += kWarp)
      variance += query[c] * query[c] * of_channel[c];
    variance = warp_sum(variance);
  }
  const float margin = p.sparse.tau * sqrtf(p.scale * p.scale * variance + detail::kSolEpsilon);
  write_row(p.routes, row, [&](int block) {
    return block < blocks && p.holds_keys(batch, block) &&
           (!(p.scale * (scores[block] - mean) <= margin) ||
            p.sparse.always_exact(row % p.routes.query_blocks, block));
  });
}

template <class T, bool Narrow>
__global__ void __launch_bounds__(kThreads, 2) select_kernel(const __grid_constant__ Params p) {
  __shared__ alignas(16) Queries queries;
  const int padded = padded_score_row(p.routes.key_blocks);
  const int groups = ceil_div(p.routes.query_blocks, kRouterRows);
  float* scores = p.scores + std::int64_t{blockIdx.x} * kRouterRows * padded;
  for (unsigned group = blockIdx.x; group < p.batch * p.heads * groups; group += gridDim.x) {
    const int flat_head = static_cast<int>(group / groups);
    const int first = static_cast<int>(group % groups) * kRouterRows;
    const int rows = min(kRouterRows, p.routes.query_blocks - first);
    const float* means = static_cast<const float*>(p.q_means.data) +
                         flat_head * p.q_means.head_stride + first * p.q_means.token_stride;
#pragma unroll 4
    for (int i = static_cast<int>(threadIdx.x); i < kRouterRows * kMaxSparseHeadDim;
         i += kThreads) {
      const int row = i / kMaxSparseHeadDim;
      const int c = i % kMaxSparseHeadDim;
      queries[row][c] = row < rows && c < p.channels() ? means[row * p.channels() + c] : 0;
    }
    __syncthreads();
    const T* keys =
        static_cast<const T*>(p.k_means.data) + flat_head / p.heads_per_kv * p.k_means.head_stride;
    score_blocks<T, Narrow>(p, queries, keys, scores);
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x) / kWarp; i < rows; i += kWarps) {
      const int row = flat_head * p.routes.query_blocks + first + i;
      if (p.sparse.kind == Sparsity::Kind::kVsa) {
        pick_top(p, scores + i * padded, row);
      } else {
        pick_above(p, scores + i * padded, queries[i], row);
      }
    }
    __syncthreads();
  }
}

/// A warp to a channel of a head's mean keys, and a thread block to the 8 that share a sector.
template <class T>
__global__ void __launch_bounds__(8 * kWarp) variance_kernel(const __grid_constant__ Params p) {
  const std::int64_t index = std::int64_t{blockIdx.x} * 8 + threadIdx.x / kWarp;
  const int flat_head = static_cast<int>(index / p.channels());
  const int batch = flat_head / (p.heads / p.heads_per_kv);
  const T* keys = static_cast<const T*>(p.k_means.data) + flat_head * p.k_means.head_stride +
                  index % p.channels();
  const auto sum_of = [&](auto term) {
    float sum = 0;
#pragma unroll 8
    for (int block = lane(); block < p.routes.key_blocks; block += kWarp) {
      const float value = term(static_cast<float>(keys[block * p.channels()]));
      sum += p.holds_keys(batch, block) ? value : 0;
    }
    return warp_sum(sum);
  };
  const float count = sum_of([](float) { return 1.0F; });
  const float mean = sum_of([](float key) { return key; }) / count;
  const float variance = sum_of([&](float key) { return (key - mean) * (key - mean); }) / count;
  if (lane() == 0) p.variances[index] = variance;
}

template <class T>
void select(const Params& p, cudaStream_t stream) {
  const std::int64_t heads = std::int64_t{p.batch} * p.heads;
  const bool vsa = p.sparse.kind == Sparsity::Kind::kVsa;
  if (!vsa && p.sparse.threshold == SolThreshold::kDiag) {
    launch(variance_kernel<T>, heads / p.heads_per_kv * p.q_means.token_stride / 8, 8 * kWarp, 0,
           stream, p);
  }
  launch(vsa ? select_kernel<T, true> : select_kernel<T, false>, router_blocks(heads, p.routes),
         kThreads, 0, stream, p);
}

}  // namespace

void select_blocks(const RoutedWorkspace& work, cudaStream_t stream) {
  const detail::Problem& problem = work.slotted;
  const Params params{.sparse = problem.sparse,
                      .q_means = work.q_means,
                      .k_means = work.routing.k_means,
                      .routes = work.routing.routes,
                      .proxies = work.routing.proxies.keys,
                      .scores = work.scores,
                      .variances = work.variances,
                      .batch = static_cast<int>(problem.q.batch),
                      .heads = static_cast<int>(problem.q.heads),
                      .heads_per_kv = static_cast<int>(problem.q.heads / problem.kv.heads),
                      .scale = problem.scale * detail::kLog2E};
  if (problem.kv.dtype == DType::kFloat16) return select<__half>(params, stream);
  return select<__nv_bfloat16>(params, stream);
}

}  // namespace fovea::cuda

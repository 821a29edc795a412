// Cuts every head's tokens down to blocks. A segment longer than a chunk takes a thread block for
// one cut, which it finds from a sample. A chunk takes one for all its remaining cuts.
#include <bit>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/order/two_means.cuh"

namespace fovea::cuda {
namespace {

using detail::Segment;

constexpr int kChunk = Segment::kChunk;

/// One head of the queries or of the keys.
struct Head {
  /// The keys' padding is never ordered.
  Segment roots[2];
  const int4* features;
  int* order;
  std::uint32_t* spare;

  /// All the query heads are counted first.
  FOVEA_INLINE Head(const Clusters& p, int number) {
    const int query_heads = p.batch * p.sides[Clusters::kQueries].heads;
    const bool queries = number < query_heads;
    const ClusterSide& side = p.sides[queries ? Clusters::kQueries : Clusters::kKeys];
    if (!queries) number -= query_heads;
    const detail::Parts parts = side.parts_of(number / side.heads);
    roots[0] = parts.clustered();
    roots[1] = queries ? parts.padding() : Segment{};
    features = reinterpret_cast<const int4*>(side.features) + side.start_of(number);
    order = side.order + side.start_of(number);
    spare = side.spare + side.start_of(number);
  }
};

FOVEA_INLINE HeldTokens& held_tokens() {
  extern __shared__ int4 memory[];
  return reinterpret_cast<HeldTokens&>(memory);
}

FOVEA_INLINE float first_share(const Segment& segment) {
  return __fdividef(static_cast<float>(segment.cut() - segment.begin),
                    static_cast<float>(segment.size()));
}

/// The tokens below this rank go to the first child, and so do the first `ties` at it.
struct Boundary {
  unsigned rank;
  int ties;
};

/// One level of the tree above the chunks. Each root has 2^level nodes there.
__global__ void __launch_bounds__(kTreeThreads, 2)
    cut_kernel(const __grid_constant__ Clusters p, int level, int roots) {
  using Scan = cub::BlockScan<int, kTreeThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  constexpr int kOwnRanks = ceil_div<int>(kRanks, kTreeThreads);
  __shared__ TwoMeans::Storage sums;
  __shared__ Scan::TempStorage scan;
  __shared__ int histogram[kTreeThreads * kOwnRanks];
  __shared__ Boundary boundary;

  const int node = static_cast<int>(blockIdx.x);
  const Head head(p, (node >> level) / roots);
  Segment segment = (node >> level) % roots == 0 ? head.roots[0] : head.roots[1];
  for (int bit = level - 1; bit >= 0 && segment.units(kChunk) > 1; --bit) {
    segment = segment.child((node >> bit & 1) != 0);
  }
  if (segment.units(kChunk) <= 1) return;

  const int own = static_cast<int>(threadIdx.x);
  const int samples = min(segment.size(), kChunk);
  HeldTokens& held = held_tokens();
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    held[i][own] =
        head.features[head.order[segment.sample(min(own * kOwnTokens + i, samples - 1), samples)]];
  }
  for (int i = 0; i < kOwnRanks; ++i) histogram[own * kOwnRanks + i] = 0;
  const Plane plane = TwoMeans(sums, held, samples - own * kOwnTokens, 0)
                          .find(first_share(segment), detail::clusters::cut_rounds(kChunk));

  // A spare word holds a token above its rank.
  static_assert(detail::kMaxSparseKeys << kRankBits <= std::int64_t{1} << 32);
  const auto number_at = [&](int slot) { return head.order[min(slot, segment.end - 1)]; };
  int next[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) next[i] = number_at(segment.begin + own + i * kTreeThreads);
  for (int first = segment.begin + own; first < segment.end; first += kChunk) {
    int numbers[kOwnTokens];
    int4 tokens[kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      numbers[i] = next[i];
      tokens[i] = __ldg(head.features + numbers[i]);
      next[i] = number_at(first + kChunk + i * kTreeThreads);
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (first + i * kTreeThreads >= segment.end) continue;
      const unsigned rank = plane.rank(tokens[i]);
      head.spare[first + i * kTreeThreads] = static_cast<unsigned>(numbers[i]) << kRankBits | rank;
      atomicAdd(histogram + rank, 1);
    }
  }
  __syncthreads();

  const int wanted = segment.cut() - segment.begin;
  int counts[kOwnRanks];
  int below[kOwnRanks];
  for (int i = 0; i < kOwnRanks; ++i) counts[i] = histogram[own * kOwnRanks + i];
  Scan(scan).ExclusiveSum(counts, below);
  for (int i = 0; i < kOwnRanks; ++i) {
    if (below[i] <= wanted && wanted < below[i] + counts[i]) {
      boundary = {static_cast<unsigned>(own * kOwnRanks + i), wanted - below[i]};
    }
  }

  __syncthreads();

  // Each child keeps its tokens' order. A warp counts, and then moves, one run of them.
  constexpr int kWarps = kTreeThreads / kWarp;
  constexpr int kDepth = 16;
  const int run = detail::round_up(ceil_div(segment.size(), kWarps), kWarp);
  const int begin = segment.begin + own / kWarp * run;
  const int end = min(begin + run, segment.end);
  const auto [limit, quota] = boundary;
  const auto each = [&](auto use) {
    for (int first = begin + lane(); first - lane() < end; first += kDepth * kWarp) {
      unsigned words[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        words[i] = first + i * kWarp < end ? head.spare[first + i * kWarp] : ~0U;
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        use(first + i * kWarp, words[i] >> kRankBits, words[i] % kRanks);
    }
  };
  int lower = 0;
  int ties = 0;
  each([&](int /*slot*/, unsigned /*token*/, unsigned rank) {
    lower += rank < limit ? 1 : 0;
    ties += rank == limit ? 1 : 0;
  });
  for (int* count : {&lower, &ties}) {
    Scan(scan).ExclusiveSum(*count, *count);
    *count = __shfl_sync(kAllLanes, *count, 0);
    __syncthreads();
  }
  const unsigned earlier_lanes = (1U << lane()) - 1;
  int taken = lower + min(ties, quota);
  each([&](int slot, unsigned token, unsigned rank) {
    const unsigned tied = __ballot_sync(kAllLanes, rank == limit);
    const bool takes =
        rank < limit || (rank == limit && ties + __popc(tied & earlier_lanes) < quota);
    const unsigned takers = __ballot_sync(kAllLanes, takes);
    const int before = taken + __popc(takers & earlier_lanes);
    if (slot < end)
      head.order[takes ? segment.begin + before : slot + wanted - before] = static_cast<int>(token);
    ties += __popc(tied);
    taken += __popc(takers);
  });
}

/// All of a level's segments find their planes together, and one sort then makes all their cuts.
__global__ void __launch_bounds__(kTreeThreads, 2)
    chunk_kernel(const __grid_constant__ Clusters p, int chunks) {
  // A key is a segment's first block, a rank, and the token's place in `numbers`. With one bit of
  // the rank dropped, three passes sort them.
  constexpr int kRadixBits = 5;
  constexpr int kPlaceBits = std::bit_width(unsigned{kChunk});
  constexpr int kSegmentBits = std::bit_width(unsigned{kChunk / kBlock});
  using Sort =
      cub::BlockRadixSort<unsigned, kTreeThreads, kOwnTokens, cub::NullType, kRadixBits, false>;
  __shared__ TwoMeans::Storage sums;
  // The sort takes the tokens' place, once they are ranked.
  HeldTokens& tokens = held_tokens();
  auto& sort = reinterpret_cast<Sort::TempStorage&>(tokens);
  static_assert(sizeof(sort) <= sizeof(tokens));
  __shared__ alignas(16) int numbers[kChunk];

  const Head head(p, static_cast<int>(blockIdx.x) / chunks);
  const int start = static_cast<int>(blockIdx.x) % chunks * kChunk;
  const int own = static_cast<int>(threadIdx.x) * kOwnTokens;
  const int block_start = start + own / kBlock * kBlock;
  // A block outside the roots is a leaf with no tokens, and stays as it is.
  Segment segment{block_start, block_start};
  for (const Segment& root : head.roots) {
    if (block_start >= root.begin && block_start < root.end) {
      segment = {max(root.begin, start), min(root.end, start + kChunk)};
    }
  }
  // The registers have no room for this.
  __shared__ int* order;
  order = head.order + start;
  const int held = segment.end - start - own;
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i)
    numbers[own + i] = i < held ? head.order[start + own + i] : 0;

  for (int depth = 0; __syncthreads_or(segment.is_leaf() ? 0 : 1) != 0; ++depth) {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i)
      tokens[i][threadIdx.x] = __ldg(head.features + numbers[own + i]);
    const int first_block = (segment.begin - start) / kBlock;
    const Plane plane =
        TwoMeans(sums, tokens, held, first_block)
            .find(first_share(segment), detail::clusters::cut_rounds(kChunk >> depth));
    unsigned keys[kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const unsigned rank = i < held ? plane.rank(tokens[i][threadIdx.x]) : kRanks - 1;
      keys[i] = (first_block << kRankBits | rank) << kPlaceBits | (own + i);
    }
    __syncthreads();
    Sort(sort).Sort(keys, kPlaceBits + 1, kPlaceBits + kRankBits + kSegmentBits);
#pragma unroll
    for (unsigned& key : keys) key = numbers[key % (1U << kPlaceBits)];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) numbers[own + i] = static_cast<int>(keys[i]);
    if (!segment.is_leaf()) segment = segment.child(block_start >= segment.cut());
  }
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    if (i < held) order[own + i] = numbers[own + i];
  }
}

}  // namespace

void cut_tree(const Clusters& clusters, cudaStream_t stream) {
  const auto& [queries, keys] = clusters.sides;
  const std::int64_t heads = std::int64_t{clusters.batch} * (queries.heads + keys.heads);
  const int chunks = ceil_div(std::max(queries.tokens, keys.tokens), kChunk);
  const int roots = queries.parts != nullptr ? 2 : 1;
  reserve_shared_memory(reinterpret_cast<const void*>(cut_kernel), sizeof(HeldTokens));
  reserve_shared_memory(reinterpret_cast<const void*>(chunk_kernel), sizeof(HeldTokens));
  for (int level = 0; 1 << level < chunks; ++level) {
    launch(cut_kernel, heads * roots << level, kTreeThreads, sizeof(HeldTokens), stream, clusters,
           level, roots);
  }
  launch(chunk_kernel, heads * chunks, kTreeThreads, sizeof(HeldTokens), stream, clusters, chunks);
}

}  // namespace fovea::cuda

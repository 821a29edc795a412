// Sparse attention's first pass over Q, K and V, a block to a warp. It takes the block means that
// routing needs, and on the way summarises K and V for quantising, or copies them into slots.
#include "cuda/prepare/key_bits.cuh"
#include "cuda/prepare/source.cuh"
#include "cuda/prepare/summary.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kWarps = 4;

/// Rows in flight. With 16, ptxas 13.0 runs out of predicates for compute capabilities 10 and 11.
#if __CUDA_ARCH__ >= 1000 && __CUDA_ARCH__ < 1200
constexpr int kDepth = 8;
#else
constexpr int kDepth = 16;
#endif

/// An empty block's mean is zero.
FOVEA_INLINE float divisor(std::uint64_t present) {
  return static_cast<float>(max(__popcll(present), 1));
}

/// A lane's `N` channels of one block.
template <class T, int N, bool Weighted = false>
class Pool {
 public:
  /// Reads the `present` ones of `tokens` slots. The others are zeros, in `copy` too. The mean
  /// takes only the `counted` ones and, if `Weighted`, weighs slot `i` by `shares[i]`.
  FOVEA_INLINE Pool(const Source& source, const View& copy, const GridPosition& at,
                    std::uint64_t present, int tokens, const float* shares = nullptr,
                    std::uint64_t counted = ~std::uint64_t{0})
      : at_(at), count_(Weighted ? 1 : divisor(present & counted)) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      sum[c] = weighted_[c] = magnitudes[c] = 0;
      low[c] = INFINITY;
      high[c] = -INFINITY;
    }
#pragma unroll 1
    for (int first = at.part * kBlock; first < min(tokens, (at.part + 1) * kBlock);
         first += kDepth, present >>= kDepth, counted >>= kDepth) {
      const auto has = [bits = static_cast<unsigned>(present)](int i) { return (bits >> i) & 1; };
      Channels<N> rows[kDepth];
      source.load<false>(rows, at.batch, at.head,
                         [&](int i) { return int2{has(i) != 0 ? first + i : -1, channel()}; });
      const float own = Weighted ? shares[first % kBlock + lane() % kDepth] : 1;
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const float share = Weighted ? __shfl_sync(kAllLanes, own, i) : 1;
        if ((has(i) & counted >> i) != 0) add(rows[i], share);
      }
      if (!reaches(copy)) continue;
      auto* to = row_of<std::uint16_t>(copy, first);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (first + i < tokens)
          *reinterpret_cast<Channels<N>*>(to + i * copy.token_stride) = rows[i];
      }
    }
  }

  [[nodiscard]] FOVEA_INLINE float mean(int c) const {
    return (Weighted ? weighted_[c] : sum[c]) / count_;
  }

  /// Writes the mean, if there is a tensor of `Stored` for it.
  template <class Stored>
  FOVEA_INLINE void store_mean(const View& means) const {
    if (!reaches(means)) return;
#pragma unroll
    for (int c = 0; c < N; ++c) row_of<Stored>(means, at_.part)[c] = static_cast<Stored>(mean(c));
  }

  static FOVEA_INLINE int channel() { return lane() * N; }

  float sum[N], magnitudes[N], low[N], high[N];

 private:
  FOVEA_INLINE void add(const Channels<N>& row, float share) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const float x = row.template get<T>(c);
      sum[c] += x;
      weighted_[c] = fmaf(share, x, weighted_[c]);
      magnitudes[c] += fabsf(x);
      low[c] = min_or_nan(low[c], x);
      high[c] = max_or_nan(high[c], x);
    }
  }

  static FOVEA_INLINE bool reaches(const View& view) {
    return view.data != nullptr && channel() < view.token_stride;
  }
  template <class Element>
  [[nodiscard]] FOVEA_INLINE Element* row_of(const View& view, int token) const {
    return static_cast<Element*>(view.data) + view.offset(at_.batch, token, at_.head) + channel();
  }

  GridPosition at_;
  float count_, weighted_[N];
};

struct PoolGrid {
  int blocks, heads;
  std::int64_t warps;

  explicit PoolGrid(const detail::Shape& shape, int block_size = kBlock)
      : blocks(ceil_div(static_cast<int>(shape.tokens), block_size)),
        heads(static_cast<int>(shape.heads)),
        warps(shape.batch * heads * blocks) {}

  [[nodiscard]] std::int64_t thread_blocks() const { return ceil_div<std::int64_t>(warps, kWarps); }
  static FOVEA_INLINE unsigned warp() { return blockIdx.x * kWarps + threadIdx.x / kWarp; }
};

template <class T, int D>
__global__ void __launch_bounds__(kWarps* kWarp)
    pool_q_kernel(Source q, PoolGrid grid, SlotOrder order, int tokens, QueryPooling to) {
  if (PoolGrid::warp() >= grid.warps) return;
  const GridPosition at(PoolGrid::warp(), grid.blocks, grid.heads);
  const QueryBits bits(order, tokens, to.parts, at.batch, at.head, at.part);
  const Pool<T, D / kWarp> pool(q, to.copy, at, bits.present, tokens, nullptr, bits.counted);
  pool.template store_mean<float>(to.means);
  pool.template store_mean<T>(to.rounded_means);
}

template <class T, int D, bool Weighted>
__global__ void __launch_bounds__(kWarps* kWarp)
    pool_kv_kernel(Source k, Source v, PoolGrid grid, Keys keys, KeyPooling to) {
  using Block = Pool<T, D / kWarp, Weighted>;
  if (PoolGrid::warp() >= grid.warps) return;
  const GridPosition at(PoolGrid::warp(), grid.blocks, grid.heads);
  const KeyBits bits(keys, at.batch, at.part);
  const float* shares =
      Weighted ? to.shares + (at.flat_head * grid.blocks + at.part) * kBlock : nullptr;
  const Block key(k, to.k_copy, at, bits.present, keys.tokens, shares);
  key.template store_mean<T>(to.k_means);
  if constexpr (!Weighted) key.template store_mean<float>(to.partial_k);
  const Block value(v, to.v_copy, at, bits.present, keys.tokens, shares);
  value.template store_mean<T>(to.v_means);
  if constexpr (!Weighted) value.template store_mean<float>(to.partial_v);
  if (to.summaries == nullptr) return;
  StoredSummary* stored = to.summaries + (at.flat_head * to.runs + at.part) * D + Block::channel();
#pragma unroll
  for (int c = 0; c < D / kWarp; ++c) {
    ChannelSummary summary{0, 0, 0, value.low[c], value.high[c]};
    if (!to.range_only)
      summary = {key.sum[c], value.sum[c], value.magnitudes[c], value.low[c], value.high[c]};
    stored[c] = summary.stored<T>();
  }
}

/// Writes the caller's tensors, which may have any strides. A mean is of `span` blocks, which it
/// joins as `derive_means` does.
template <class T, int D>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    means_kernel(Source x, PoolGrid grid, Keys keys, int span, int head_dim, View means,
                 detail::CountsView counts) {
  using Block = Pool<T, D / kWarp>;
  if (PoolGrid::warp() >= grid.warps) return;
  const GridPosition at(PoolGrid::warp(), grid.blocks, grid.heads);
  const int first = at.part * span;
  int count = 0;
  for (int part = first; part < first + span; ++part) {
    count += __popcll(KeyBits(keys, at.batch, part).present);
  }
  if (at.head == 0 && lane() == 0) counts.store(at.batch, at.part, count);
  float joined[D / kWarp] = {};
  GridPosition own = at;
#pragma unroll 1
  for (own.part = first; own.part < first + span; ++own.part) {
    const KeyBits bits(keys, at.batch, own.part);
    const Block block(x, View{}, own, bits.present, keys.tokens);
    const float share = share_of(__popcll(bits.present), count);
#pragma unroll
    for (int c = 0; c < D / kWarp; ++c) joined[c] = fmaf(share, block.mean(c), joined[c]);
  }
  const bool valid = keys.span(at.batch).length != KeySpan::kInvalid;
#pragma unroll
  for (int c = 0; c < D / kWarp; ++c) {
    const int channel = Block::channel() + c;
    if (channel >= head_dim) continue;
    const std::int64_t index =
        means.offset(at.batch, at.part, at.head) + channel * means.channel_stride;
    const float mean = valid ? joined[c] : NAN;
    with_float_type(means.dtype, [&]<class Stored>(Stored) {
      static_cast<Stored*>(means.data)[index] = static_cast<Stored>(mean);
    });
  }
}

}  // namespace

void pool_q(const detail::Problem& problem, const View& q, const SlotOrder& order,
            const QueryPooling& to, cudaStream_t stream) {
  const PoolGrid grid(problem.q);
  with_sparse_type_and_head_dim(problem.kv, [&]<class T, int D>() {
    launch(pool_q_kernel<T, D>, grid.thread_blocks(), kWarps * kWarp, 0, stream,
           Source(q, problem.q, order), grid, order, static_cast<int>(problem.q.tokens), to);
  });
}

void pool_kv(const KvFormat& format, const View& k, const View& v, const Keys& keys,
             const KeyPooling& to, cudaStream_t stream) {
  const detail::Shape shape = with_tokens(shape_of(format), keys.tokens);
  const PoolGrid grid(shape);
  with_sparse_type_and_head_dim(format, [&]<class T, int D>() {
    launch(to.shares != nullptr ? pool_kv_kernel<T, D, true> : pool_kv_kernel<T, D, false>,
           grid.thread_blocks(), kWarps * kWarp, 0, stream, Source(k, shape, keys.order),
           Source(v, shape, keys.order), grid, keys, to);
  });
}

void write_means(const detail::Problem& problem, const View& x, const Keys& keys,
                 const detail::SparseArgs& to, cudaStream_t stream) {
  const KvFormat& format = problem.kv;
  const int block_size = problem.sparse.key_block_size;
  detail::Shape shape = shape_of(format);
  // The counts are wanted even without heads: one head of no channels writes them.
  if (shape.heads == 0) shape = {shape.batch, shape.tokens, 1, 0};
  const PoolGrid grid(shape, block_size);
  with_sparse_type_and_head_dim(format, [&]<class T, int D>() {
    launch(means_kernel<T, D>, grid.thread_blocks(), kWarps * kWarp, 0, stream,
           Source(x, shape, keys.order), grid, keys, block_size / kBlock,
           static_cast<int>(shape.head_dim), to.means, to.counts);
  });
}

}  // namespace fovea::cuda

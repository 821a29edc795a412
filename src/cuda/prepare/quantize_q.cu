// Rotates and quantises Q, with a scale for each token. For a router it takes each block's mean
// too.
#include "cuda/prepare/key_bits.cuh"
#include "cuda/prepare/token.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

struct Params {
  Source q;
  QuantizedRows out;
  float* shifts;
  const float* key_mean;
  Requests requests;
  /// `blocks` are those of a head, in `quantized_queries`.
  int batch, tokens, blocks, heads, heads_per_kv;
  Factor scale;
  QkFormat format;
  bool rotate, wants_lse;
  SlotOrder order;
  QueryPooling pooling;
};

/// Rows are padded against bank conflicts.
template <int D>
using HeldQueries = Channels<8>[kBlock][D / 8 + 4];

/// Adds the queries up in the order of `pool_q`, which gives its bits. A thread has two channels.
template <class T, int D>
FOVEA_INLINE void store_means(const Params& p, const GridPosition& at, const HeldQueries<D>& held) {
  const int channel = 2 * static_cast<int>(threadIdx.x);
  if (channel >= D) return;
  const QueryBits bits(p.order, p.tokens, p.pooling.parts, at.batch, at.head, at.part);
  float2 sum{};
#pragma unroll 8
  for (int token = 0; token < kBlock; ++token) {
    const float2 pair = unpack_pair<T>(held[token][channel / 8].pairs[channel % 8 / 2]);
    if ((bits.counted >> token & 1) != 0) sum = {sum.x + pair.x, sum.y + pair.y};
  }
  const auto count = static_cast<float>(max(__popcll(bits.counted), 1));
  const auto store = [&]<class Stored>(const View& means, Stored) {
    if (means.data == nullptr || channel >= means.token_stride) return;
    Stored* to =
        static_cast<Stored*>(means.data) + means.offset(at.batch, at.part, at.head) + channel;
    to[0] = static_cast<Stored>(sum.x / count);
    to[1] = static_cast<Stored>(sum.y / count);
  };
  store(p.pooling.means, float{});
  store(p.pooling.rounded_means, T{});
}

template <class T, int D, bool Pools>
__global__ void __launch_bounds__(kTokenThreads) quantize_q_kernel(const Params p) {
  using Query = Token<T, D>;
  GridPosition at(blockIdx.x, p.blocks, p.heads);
  const std::int64_t first_row = (at.flat_head * p.blocks + at.part) * kBlock;
  if (p.requests.exist()) {
    at.find_request(p.batch, p.heads, [&](int i) { return p.requests.at[i].origin / kBlock + i; });
  }
  const int token = at.part * kBlock + Query::index();
  const std::int64_t row = first_row + Query::index();
  const bool writer = lane() % 4 == 0;
  const int queries = p.requests.exist() ? p.requests.at[at.batch].queries : p.tokens;
  if (at.part < 0 || at.part * kBlock >= queries) return;

  __shared__ std::conditional_t<Pools, HeldQueries<D>, Channels<8>[1][1]> held;
  Query query(p.q, at, token < queries ? token : -1, Pools ? held[Query::index()] : nullptr);
  if constexpr (Pools) {
    __syncthreads();
    store_means<T, D>(p, at, held);
  }
  const float softmax_scale = p.scale.get();
  const std::int64_t kv_head = static_cast<int>(at.flat_head) / p.heads_per_kv;
  const float shift = p.wants_lse ? softmax_scale * query.dot(p.key_mean + kv_head * D) : 0;
  if (writer) p.shifts[row] = shift;
  if (p.rotate) query.rotate();
  const float scale = Query::scale_for(query.magnitude(), p.format);
  // The sign of the softmax scale goes into Q, so that the loop's largest product is the largest
  // score.
  query.store(p.out.blocks + first_row * D, Query::index(), copysignf(scale, softmax_scale),
              p.format);
  if (writer) p.out.scales[row] = scale * fabsf(softmax_scale) * (p.rotate ? 1.0F / D : 1.0F);
}

}  // namespace

void quantize_q(const detail::Problem& problem, const detail::AttendArgs& args,
                const PreparedKv& kv, const Scratch& scratch, cudaStream_t stream,
                const QueryPooling& pooling) {
  const detail::Shape& shape = problem.q;
  if (shape.batch == 0) return;
  const detail::Shape stored = quantized_queries(problem);
  const Params params{.q = Source(args.q, shape, scratch.order)
                               .through({.offsets = args.q_offsets}, problem.kv.dtype),
                      .out = scratch.quantized,
                      .shifts = scratch.shifts,
                      .key_mean = kv.quantized.key_mean,
                      .requests = scratch.requests,
                      .batch = static_cast<int>(shape.batch),
                      .tokens = static_cast<int>(shape.tokens),
                      .blocks = static_cast<int>(ceil_div<std::int64_t>(stored.tokens, kBlock)),
                      .heads = static_cast<int>(shape.heads),
                      .heads_per_kv = static_cast<int>(shape.heads / problem.kv.heads),
                      .scale = softmax_scale(problem, args),
                      .format = problem.kv.qk,
                      .rotate = problem.kv.rotate,
                      .wants_lse = args.result.lse.data != nullptr || args.sinks.data != nullptr,
                      .order = scratch.order,
                      .pooling = pooling};
  with_type_and_head_dim(problem.kv, [&]<class T, int D>() {
    constexpr bool kCanPool = D <= kMaxSparseHeadDim;
    launch(pooling.means.data != nullptr ? quantize_q_kernel<T, D, kCanPool>
                                         : quantize_q_kernel<T, D, false>,
           stored.batch * stored.heads * params.blocks, kTokenThreads, 0, stream, params);
  });
}

}  // namespace fovea::cuda

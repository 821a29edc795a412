// The first pass over K and V: per channel, the means and V's range over the counted keys.
// Runs of tokens are summarised apart and then added in a fixed order, so the bits never vary.
#include "cuda/prepare/source.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 256;

FOVEA_INLINE ChannelSummary no_keys() { return {0, 0, INFINITY, -INFINITY}; }

FOVEA_INLINE ChannelSummary combine(const ChannelSummary& a, const ChannelSummary& b) {
  return {a.key_sum + b.key_sum, a.value_sum + b.value_sum, min_or_nan(a.value_low, b.value_low),
          max_or_nan(a.value_high, b.value_high)};
}

template <class T, int D>
__global__ void __launch_bounds__(kThreads, 2)
    summarize_runs(Source k, Source v, Keys keys, QuantizedKv kv, int heads) {
  constexpr int kRows = kThreads / (D / 8);  // Tokens that the thread block reads at once.
  constexpr int kDepth = 4;                  // Loads in flight from each of K and V.
  const GridPosition at(blockIdx.x, kv.runs, heads);
  const KeySpan span = keys.span(at.batch);
  const int row = static_cast<int>(threadIdx.x) / (D / 8);
  const int channel = static_cast<int>(threadIdx.x) % (D / 8) * 8;
  const int end = min((at.part + 1) * kv.run_tokens, span.end);

  ChannelSummary mine[8];
#pragma unroll
  for (ChannelSummary& summary : mine) summary = no_keys();
  for (int first = at.part * kv.run_tokens + row; first < end; first += kDepth * kRows) {
    int tokens[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int token = first + i * kRows;
      const bool counted = token < end && keys.role(span, at.batch, token) == KeyRole::kCounted;
      tokens[i] = counted ? token : -1;
    }
    const auto where = [&](int i) { return int2{tokens[i], channel}; };
    Channels<8> key[kDepth];
    Channels<8> value[kDepth];
    k.load(key, at.batch, at.head, where);
    v.load(value, at.batch, at.head, where);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (tokens[i] < 0) continue;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const float x = value[i].template get<T>(c);
        mine[c] = combine(mine[c], {key[i].template get<T>(c), x, x, x});
      }
    }
  }

  __shared__ ChannelSummary rows[kRows][8][D / 8];
#pragma unroll
  for (int c = 0; c < 8; ++c) rows[row][c][channel / 8] = mine[c];
  __syncthreads();
  if (threadIdx.x >= D) return;
  const unsigned c = threadIdx.x / (D / 8);
  const unsigned unit = threadIdx.x % (D / 8);
  ChannelSummary total = no_keys();
#pragma unroll 4
  for (int r = 0; r < kRows; ++r) total = combine(total, rows[r][c][unit]);
  kv.summaries[(at.flat_head * kv.runs + at.part) * D + unit * 8 + c] = total;
}

/// fp16 gets a power of two, which changes no digits and brings any bf16 channel below 2^15.
FOVEA_INLINE float value_scale(float magnitude, PvFormat pv) {
  constexpr unsigned kExponentBits = 0x7f800000;
  if (pv == PvFormat::kFp8) return magnitude / detail::kFp8Max;
  return __uint_as_float(__float_as_uint(magnitude) & kExponentBits) * 0x1p-14F;
}

constexpr int kCombiningWarps = 16;

/// A thread block has 32 channels of a head, and its warps share out the runs.
__global__ void __launch_bounds__(kCombiningWarps* kWarp)
    combine_runs(Keys keys, QuantizedKv kv, int heads, int head_dim, KvFormat format) {
  __shared__ ChannelSummary parts[kCombiningWarps][kWarp];
  const std::int64_t index = std::int64_t{blockIdx.x} * kWarp + lane();
  const std::int64_t head = blockIdx.x / (head_dim / kWarp);
  const ChannelSummary* first = kv.summaries + index + head * (kv.runs - 1) * head_dim;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  ChannelSummary total = no_keys();
#pragma unroll 4
  for (int run = warp; run < kv.runs; run += kCombiningWarps) {
    total = combine(total, first[run * head_dim]);
  }
  parts[warp][lane()] = total;
  __syncthreads();
  if (warp != 0) return;
#pragma unroll
  for (int other = 1; other < kCombiningWarps; ++other)
    total = combine(total, parts[other][lane()]);

  const int counted = keys.span(static_cast<int>(head / heads)).counted;
  if (total.value_low > total.value_high) total = {};
  const auto count = static_cast<float>(max(counted, 1));
  // fp16 holds V exactly as it is. Smoothing would make it round, with a bias.
  const float mean = format.smooth_v && format.pv == PvFormat::kFp8 ? total.value_sum / count : 0;
  const float magnitude = max_or_nan(max_or_nan(total.value_high - mean, mean - total.value_low),
                                     detail::kLeastMagnitude);
  kv.key_mean[index] = format.smooth_k ? total.key_sum / count : 0;
  kv.channels[index] = {.scale = value_scale(magnitude, format.pv),
                        .offset = mean,
                        .low = total.value_low,
                        .high = total.value_high};
  kv.tallies[index] = 0;
}

}  // namespace

void summarize_kv(const KvFormat& format, const detail::PrepareArgs& args, const PreparedKv& kv,
                  cudaStream_t stream) {
  const detail::Shape shape = shape_of(format);
  const int heads = static_cast<int>(format.heads);
  with_type_and_head_dim(format, [&]<class T, int D>() {
    launch(summarize_runs<T, D>, format.batch * heads * kv.quantized.runs, kThreads, 0, stream,
           Source(args.k, shape).through(args.k_map, format.dtype),
           Source(args.v, shape).through(args.v_map, format.dtype), kv.keys, kv.quantized, heads);
  });
}

void combine_summaries(const KvFormat& format, const PreparedKv& kv, cudaStream_t stream) {
  const int head_dim = padded_head_dim(format.head_dim);
  launch(combine_runs, format.batch * format.heads * head_dim / kWarp, kCombiningWarps * kWarp, 0,
         stream, kv.keys, kv.quantized, static_cast<int>(format.heads), head_dim, format);
}

}  // namespace fovea::cuda

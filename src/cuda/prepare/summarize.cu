// The first pass over K and V: per channel, the means and V's range over the counted keys.
// Runs of tokens are summarised apart and then added in a fixed order, so the bits never vary.
#include "core/fp8_values.hpp"
#include "cuda/prepare/source.cuh"
#include "cuda/prepare/summary.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 256;
/// Channels to a thread block. Every padded head size is a multiple.
constexpr int kStrip = 64;

/// fp16 gets a power of two, which changes no digits and brings any bf16 channel below 2^15.
FOVEA_INLINE float value_scale(float magnitude, PvFormat pv) {
  if (pv == PvFormat::kFp8) return magnitude / detail::kFp8Max;
  return power_of_two_below(magnitude) * 0x1p-14F;
}

struct Params {
  Keys keys;
  QuantizedKv kv;
  KvFormat format;
  int heads, head_dim;
};

/// Writes the `index`th channel's terms, from the summary of all its `counted` keys.
FOVEA_INLINE void write_terms(const Params& p, std::int64_t index, ChannelSummary total,
                              int counted) {
  const KvFormat& format = p.format;
  if (total.value_low > total.value_high) total = {};
  const auto count = static_cast<float>(max(counted, 1));
  // fp16 holds V exactly as it is. Smoothing would make it round, with a bias.
  const detail::ValueTerms terms(total.value_sum / count, total.magnitude_sum / count,
                                 total.value_low, total.value_high,
                                 format.smooth_v && format.pv == PvFormat::kFp8);
  const float magnitude =
      max_or_nan(max_or_nan(total.value_high - terms.offset, terms.offset - total.value_low),
                 detail::kLeastMagnitude);
  p.kv.key_mean[index] = format.smooth_k ? total.key_sum / count : 0;
  p.kv.channels[index] = {.scale = value_scale(magnitude, format.pv),
                          .offset = terms.offset,
                          .low = total.value_low,
                          .high = total.value_high};
  p.kv.leans[index] = terms.lean;
  p.kv.inverse_magnitudes[index] = terms.inverse_magnitude;
}

/// A thread block has a strip of one run. If that is the only run, it writes the strip's terms.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) summarize_runs(Source k, Source v, const Params p) {
  constexpr int kUnits = kStrip / 8;
  constexpr int kRows = kThreads / kUnits;  // Tokens that the thread block reads at once.
  constexpr int kDepth = 4;                 // Loads in flight from each of K and V.
  const unsigned strips = p.head_dim / kStrip;
  const GridPosition at(blockIdx.x / strips, p.kv.runs, p.heads);
  const int first_channel = static_cast<int>(blockIdx.x % strips) * kStrip;
  const KeySpan span = p.keys.span(at.batch);
  const int row = static_cast<int>(threadIdx.x) / kUnits;
  const int unit = static_cast<int>(threadIdx.x) % kUnits;
  const int end = min((at.part + 1) * p.kv.run_tokens, span.end);

  // The extremes stay in pairs of channels, which saves registers.
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  StoredSummary mine[8] = {};
  Pair low[4];
  Pair high[4];
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    low[pair] = Pair{T(INFINITY), T(INFINITY)};
    high[pair] = Pair{T(-INFINITY), T(-INFINITY)};
  }
  for (int first = at.part * p.kv.run_tokens + row; first < end; first += kDepth * kRows) {
    int tokens[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int token = first + i * kRows;
      const bool counted = token < end && p.keys.role(span, at.batch, token) == KeyRole::kCounted;
      tokens[i] = counted ? token : -1;
    }
    const auto where = [&](int i) { return int2{tokens[i], first_channel + 8 * unit}; };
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
        mine[c].key_sum += key[i].template get<T>(c);
        mine[c].value_sum += x;
        mine[c].magnitude_sum += fabsf(x);
      }
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const Pair two = reinterpret_cast<const Pair&>(value[i].pairs[pair]);
        low[pair] = __hmin2_nan(low[pair], two);
        high[pair] = __hmax2_nan(high[pair], two);
      }
    }
  }

  __shared__ StoredSummary rows[kRows][8][kUnits];
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    const Pair range =
        c % 2 == 0 ? Pair{low[c / 2].x, high[c / 2].x} : Pair{low[c / 2].y, high[c / 2].y};
    mine[c].value_range = reinterpret_cast<const std::uint32_t&>(range);
    rows[row][c][unit] = mine[c];
  }
  __syncthreads();
  if (threadIdx.x >= kStrip) return;
  // The first threads take a channel each: `row` now picks one of a unit's eight.
  auto total = ChannelSummary::of_no_keys();
#pragma unroll 8
  for (const auto& of_row : rows) total.add(ChannelSummary::from<T>(of_row[row][unit]));
  const std::int64_t index =
      (at.flat_head * p.kv.runs + at.part) * p.head_dim + first_channel + 8 * unit + row;
  if (p.kv.runs == 1) return write_terms(p, index, total, span.counted);
  p.kv.summaries[index] = total.stored<T>();
}

constexpr int kCombiningWarps = 16;

/// A thread block has 32 channels of a head, and its warps share out the runs.
template <class T>
__global__ void __launch_bounds__(kCombiningWarps* kWarp) combine_runs(const Params p) {
  __shared__ ChannelSummary parts[kCombiningWarps][kWarp];
  const std::int64_t index = std::int64_t{blockIdx.x} * kWarp + lane();
  const std::int64_t head = blockIdx.x / (p.head_dim / kWarp);
  const StoredSummary* first = p.kv.summaries + index + head * (p.kv.runs - 1) * p.head_dim;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  auto total = ChannelSummary::of_no_keys();
#pragma unroll 8
  for (int run = warp; run < p.kv.runs; run += kCombiningWarps) {
    total.add(ChannelSummary::from<T>(first[run * p.head_dim]));
  }
  parts[warp][lane()] = total;
  __syncthreads();
  if (warp != 0) return;
#pragma unroll
  for (int other = 1; other < kCombiningWarps; ++other) total.add(parts[other][lane()]);
  write_terms(p, index, total, p.keys.span(static_cast<int>(head / p.heads)).counted);
}

Params params_of(const KvFormat& format, const PreparedKv& kv) {
  return {.keys = kv.keys,
          .kv = kv.quantized,
          .format = format,
          .heads = static_cast<int>(format.heads),
          .head_dim = padded_head_dim(format.head_dim)};
}

}  // namespace

void summarize_kv(const KvFormat& format, const detail::PrepareArgs& args, const PreparedKv& kv,
                  cudaStream_t stream) {
  const detail::Shape shape = shape_of(format);
  const Params p = params_of(format, kv);
  launch(format.dtype == DType::kFloat16 ? summarize_runs<__half> : summarize_runs<__nv_bfloat16>,
         format.batch * p.heads * p.kv.runs * (p.head_dim / kStrip), kThreads, 0, stream,
         Source(args.k, shape).through(args.k_map, format.dtype),
         Source(args.v, shape).through(args.v_map, format.dtype), p);
  if (p.kv.runs != 1) combine_summaries(format, kv, stream);
}

void combine_summaries(const KvFormat& format, const PreparedKv& kv, cudaStream_t stream) {
  const Params p = params_of(format, kv);
  launch(format.dtype == DType::kFloat16 ? combine_runs<__half> : combine_runs<__nv_bfloat16>,
         format.batch * p.heads * p.head_dim / kWarp, kCombiningWarps * kWarp, 0, stream, p);
}

}  // namespace fovea::cuda

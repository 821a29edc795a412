#include "cpu/attend/query_tile.hpp"

namespace fovea::cpu {
namespace {

Columns load_queries(const TileJob& job, int lane) {
  Rows rows;
  for (int i = 0; i < kPanel; ++i) {
    const int loaded = lane + i < job.count ? job.head_dim() : 0;
    job.prefetch_after(job.args.q, lane + i);
    if (loaded > 0) load_input(job.args.q, job.query(lane + i), loaded, rows[i].data());
    std::fill(rows[i].begin() + loaded, rows[i].begin() + job.storage.depth, 0.0F);
  }
  return {rows, job.storage.depth};
}

/// Rounds the queries to the keys' coding, and takes their scales into the tile's factors.
void quantize(const TileJob& job, const Kernel& kernel, Columns& queries, int lane, Tile& tile) {
  const Coding coding = tile.key_coding;
  if (job.problem.kv.rotate) queries.rotate();
  const float rotation_gain = job.problem.kv.rotate ? static_cast<float>(tile.depth) : 1.0F;
  const bool pairs = coding == Coding::kInt8 && kernel.limits_pairs;
  const PerToken scales = queries.fit(queries.magnitudes(pairs), job.problem.kv.qk);
  queries.round_to(coding);
  const PerToken sums = queries.sums();
  for (int i = 0; i < kPanel; ++i) {
    tile.factor[lane + i] *= scales[i] / rotation_gain;
    if (coding == Coding::kInt8) tile.excess[lane + i] = kKeyOffset * static_cast<int>(sums[i]);
  }
}

void blend(const Gates& gates, Place query, int channels, Row& row) {
  Row gate;
  if (gates.fine_gate.data != nullptr) {
    load_row(gates.fine_gate, query, channels, gate.data());
    for (int c = 0; c < channels; ++c) row[c] *= gate[c];
  }
  if (gates.gate.data != nullptr) {
    load_row(gates.gate, query, channels, gate.data());
    for (int c = 0; c < channels; ++c) row[c] += gate[c] * gates.coarse[c];
  }
}

float times(float number, const float* factor) {
  return factor != nullptr ? number * *factor : number;
}

/// Adds a sink to a row's LSE, and returns the share of the softmax that is left to the keys.
float add_sink(float sink, float& lse) {
  if (sink == -kInfinity) return 1;
  const float gap = sink - lse;
  const float lesser = std::exp(-std::abs(gap));
  lse = std::max(lse, sink) + std::log1p(lesser);
  return (gap > 0 ? lesser : 1) / (1 + lesser);
}

void write_query(const TileJob& job, const Tile& tile, const Gates& gates, int lane,
                 float lse_offset, Row& row) {
  const detail::Result& result = job.args.result;
  const Place query = job.query(lane);
  const int channels = job.head_dim();
  const float sum = tile.sum[lane];
  const detail::SinksView& sinks = job.args.sinks;
  const float sink = sinks.data != nullptr ? sinks.data[query.head * sinks.stride] : -kInfinity;
  if (std::isnan(sum) || std::isnan(sink)) return fill_query(job, gates, lane, kNaN, kNaN);
  if (sum == 0) return fill_query(job, gates, lane, 0, sink);

  const float share = 1 / tile.rounded_sum[lane];
  for (int c = 0; c < channels; ++c) row[c] *= share;
  if (tile.value_coding == Coding::kFp8) {
    const HeadStats& stats = job.stats();
    for (int c = 0; c < channels; ++c) {
      row[c] = std::clamp(row[c] * stats.value_scale[c] + stats.value_offset[c], stats.value_min[c],
                          stats.value_max[c]);
    }
  }
  float lse = 0;
  if (result.lse.data != nullptr || sinks.data != nullptr) {
    lse = tile.max[lane] * detail::kLn2 + std::log(sum) + lse_offset;
  }
  const float gain = add_sink(sink, lse) * times(job.problem.out_scale, job.args.out_factor);
  if (gain != 1) {
    for (int c = 0; c < channels; ++c) row[c] *= gain;
  }
  if (gates.ungated.data != nullptr) store_row(gates.ungated, query, channels, row.data());
  blend(gates, query, channels, row);
  store_row(result.out, query, channels, row.data());
  if (result.lse.data != nullptr) result.lse.at(query.batch, query.token, query.head) = lse;
}

}  // namespace

void store_queries(const Kernel& kernel, const Columns& queries, int lane, Tile& tile) {
  void* target = &tile.queries[0][lane];
  constexpr std::size_t kPitchBytes = sizeof tile.queries[0];
  if (tile.key_coding == Coding::kBFloat16 && kernel.multiplies_bf16) {
    queries.pack_as<Bf16>(target, kPitchBytes);
  } else if (tile.key_coding == Coding::kInt8 && kernel.multiplies_int8) {
    queries.pack_as<Int8<0>>(target, kPitchBytes);
  } else {
    queries.pack_as<Fp32>(target, kPitchBytes);
  }
}

LseOffsets open_tile(const TileJob& job, const Kernel& kernel, Tile& tile) {
  const KvStorage& storage = job.storage;
  // With E4M3 values a panel's queries decide together, so those that fill it up need scores too.
  tile.count = storage.value_coding == Coding::kFp8 ? job.lanes() : job.count;
  tile.depth = storage.depth;
  tile.channels = storage.channels;
  tile.key_coding = storage.key_coding;
  tile.value_coding = storage.value_coding;
  const float scale = times(job.problem.scale, job.args.score_factor);
  std::ranges::fill(tile.factor, scale * detail::kLog2E);
  std::ranges::fill(tile.max, detail::kNoScore);
  std::ranges::fill(tile.sum, 0.0F);
  std::ranges::fill(tile.rounded_sum, 0.0F);
  for (int c = 0; c < storage.channels; ++c) std::fill_n(tile.out[c], job.lanes(), 0.0F);

  LseOffsets offsets{};
  for (int lane = 0; lane < job.count; lane += kPanel) {
    Columns queries = load_queries(job, lane);
    if (job.problem.kv.quantized) {
      const PerToken dots = queries.dot(job.stats().key_mean);
      for (int i = 0; i < kPanel; ++i) offsets[lane + i] = scale * dots[i];
      quantize(job, kernel, queries, lane, tile);
    }
    store_queries(kernel, queries, lane, tile);
  }
  return offsets;
}

void fill_query(const TileJob& job, const Gates& gates, int index, float out, float lse) {
  fill_result(job.args.result, job.query(index), job.head_dim(), out, lse);
  if (gates.ungated.data == nullptr) return;
  fill_result({.out = gates.ungated, .lse = {}}, job.query(index), job.head_dim(), out, lse);
}

void close_tile(const TileJob& job, const LseOffsets& offsets, const Tile& tile,
                const Gates& gates) {
  Rows rows;
  for (int start = 0; start < job.count; start += kPanel) {
    transpose(&tile.out[0][start], kPitch, tile.channels, kPanel, rows[0].data(), kRowPitch);
    for (int lane = start; lane < std::min(start + kPanel, job.count); ++lane) {
      for (const detail::View* view : {&gates.gate, &gates.fine_gate, &job.args.result.out})
        job.prefetch_after(*view, lane);
      write_query(job, tile, gates, lane, offsets[lane], rows[lane - start]);
    }
  }
}

}  // namespace fovea::cpu

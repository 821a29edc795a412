// Turns the offsets of packed queries into a schedule, and fills the rows that no tile will write.
#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kFillingBlocks = 128;

struct Params {
  detail::OffsetsView offsets;
  Requests requests;
  detail::Result result;
  int batch, tokens, heads, head_dim;
  int longest, tile_rows, splits;
};

/// Writes some tokens' rows in every split, as the whole grid. A warp takes a row.
FOVEA_INLINE void fill(const Params& p, int first, int end, float value, float lse) {
  const View& out = p.result.out;
  const std::int64_t rows = std::int64_t{end - first} * p.heads * p.splits;
  for (std::int64_t row = (blockIdx.x * kThreads + threadIdx.x) / kWarp; row < rows;
       row += kFillingBlocks * kThreads / kWarp) {
    const std::int64_t head = row % p.heads;
    const std::int64_t position = row / p.heads;
    const std::int64_t token = first + position / p.splits + position % p.splits * p.tokens;
    with_float_type(out.dtype, [&]<class T>(T) {
      T* to = static_cast<T*>(out.data) + out.offset(0, token, head);
#pragma unroll 1
      for (int channel = lane(); channel < p.head_dim; channel += kWarp) {
        to[channel * out.channel_stride] = static_cast<T>(value);
      }
    });
    if (p.result.lse.data != nullptr && lane() == 0) p.result.lse.at(0, token, head) = lse;
  }
}

/// Gives each request its run of row tiles, as one thread block. A bad request has none.
FOVEA_INLINE void deal(const Params& p, bool malformed) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage storage;
  int dealt = 0;
  for (int first = 0; first < p.batch; first += kThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    Request request{};
    if (index < p.batch && !malformed) {
      request.origin = p.offsets.at(index);
      const int queries = p.offsets.at(index + 1) - request.origin;
      request.queries = queries <= p.longest ? queries : 0;
      request.tiles = ceil_div(request.queries, p.tile_rows);
    }
    int total = 0;
    Scan(storage).ExclusiveSum(request.tiles, request.first_tile, total);
    request.first_tile += dealt;
    dealt += total;
    if (index < p.batch) p.requests.at[index] = request;
    for (int i = 0; i < request.tiles; ++i) p.requests.owners[request.first_tile + i] = index;
    __syncthreads();
  }
  for (int tile = dealt + static_cast<int>(threadIdx.x); tile < p.requests.most_tiles;
       tile += kThreads) {
    p.requests.owners[tile] = Requests::kNoOwner;
  }
}

__global__ void __launch_bounds__(kThreads) requests_kernel(const __grid_constant__ Params p) {
  const int first = p.offsets.at(0);
  const int end = p.offsets.at(p.batch);
  bool descends = false;
  bool too_long = false;
  for (int index = static_cast<int>(threadIdx.x); index < p.batch; index += kThreads) {
    const std::int64_t queries = std::int64_t{p.offsets.at(index + 1)} - p.offsets.at(index);
    descends |= queries < 0;
    too_long |= queries > p.longest;
  }
  const bool malformed = __syncthreads_or(descends || first < 0 || end > p.tokens) != 0;
  const bool any_too_long = __syncthreads_or(too_long) != 0;
  if (blockIdx.x == 0) deal(p, malformed);
  if (malformed) return fill(p, 0, p.tokens, NAN, NAN);

  fill(p, 0, first, 0, -INFINITY);
  fill(p, end, p.tokens, 0, -INFINITY);
  for (int index = 0; any_too_long && index < p.batch; ++index) {
    const int origin = p.offsets.at(index);
    const int next = p.offsets.at(index + 1);
    if (next - origin > p.longest) fill(p, origin, next, NAN, NAN);
  }
}

}  // namespace

void route_requests(const detail::Problem& problem, const detail::AttendArgs& args,
                    const Division& division, const Requests& requests, cudaStream_t stream) {
  launch(requests_kernel, kFillingBlocks, kThreads, 0, stream,
         Params{.offsets = args.q_offsets,
                .requests = requests,
                .result = args.result,
                .batch = static_cast<int>(problem.q.batch),
                .tokens = static_cast<int>(problem.sequences.query_tokens),
                .heads = static_cast<int>(problem.q.heads),
                .head_dim = static_cast<int>(problem.q.head_dim),
                .longest = static_cast<int>(problem.q.tokens),
                .tile_rows = division.tile_rows,
                .splits = division.splits});
}

}  // namespace fovea::cuda

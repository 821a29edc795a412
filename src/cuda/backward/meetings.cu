// The forward's routes as each side sees them, and the order in which its blocks are taken.
#include <cub/block/block_scan.cuh>

#include "cuda/backward/stages.hpp"
#include "cuda/device.cuh"

namespace fovea::cuda::backward {
namespace {

constexpr int kTurningWarps = 4;
constexpr int kRanks = 1024;

/// A warp transposes 32 by 32 bits.
__global__ void __launch_bounds__(kTurningWarps* kWarp)
    turn_kernel(Meetings from, Meetings turned, std::uint32_t* to, int heads, std::int64_t warps) {
  const std::int64_t warp = std::int64_t{blockIdx.x} * kTurningWarps + threadIdx.x / kWarp;
  if (warp >= warps) return;
  const auto key_word = static_cast<int>(warp % from.words);
  const auto query_word = static_cast<int>(warp / from.words % turned.words);
  const auto flat_head = static_cast<int>(warp / from.words / turned.words);
  const int batch = flat_head / heads;
  const int head = flat_head % heads;
  const int query = query_word * kWarp + lane();
  const std::uint32_t word =
      query < from.rows ? from.bits[from.offset(batch, head, query) + key_word] : 0;
  std::uint32_t own = 0;
#pragma unroll
  for (int bit = 0; bit < kWarp; ++bit) {
    const std::uint32_t column = __ballot_sync(kAllLanes, ((word >> bit) & 1) != 0);
    if (bit == lane()) own = column;
  }
  const int key = key_word * kWarp + lane();
  if (key < turned.rows) to[turned.offset(batch, head, key) + query_word] = own;
}

/// A thread block sorts one head of one batch entry, by counting. A block that everything visits
/// would hold up the whole sweep if it came last. No result depends on the order.
__global__ void __launch_bounds__(kRanks)
    rank_kernel(Meetings meetings, int batch_size, int blocks, int group, int* ranking) {
  using Scan = cub::BlockScan<int, kRanks>;
  __shared__ Scan::TempStorage storage;
  __shared__ int places[kRanks];
  const int batch = static_cast<int>(blockIdx.x % batch_size);
  const int head = static_cast<int>(blockIdx.x / batch_size);
  const auto rank = [&](int block) {
    std::int64_t count = 0;
    for (int i = 0; block < meetings.rows && i < group; ++i) {
      const std::uint32_t* row = meetings.bits + meetings.offset(batch, head * group + i, block);
      for (int word = 0; word < meetings.words; ++word) count += __popc(row[word]);
    }
    const float most = static_cast<float>(group) * static_cast<float>(meetings.words * kWarp + 1);
    return max(kRanks - 1 - static_cast<int>(__fdividef(static_cast<float>(count * kRanks), most)),
               0);
  };
  const int own = static_cast<int>(threadIdx.x);
  places[own] = 0;
  __syncthreads();
  for (int block = own; block < blocks; block += kRanks) atomicAdd(places + rank(block), 1);
  __syncthreads();
  Scan(storage).ExclusiveSum(places[own], places[own]);
  __syncthreads();
  for (int block = own; block < blocks; block += kRanks) {
    ranking[blockIdx.x * blocks + atomicAdd(places + rank(block), 1)] = batch * blocks + block;
  }
}

}  // namespace

std::array<Meetings, 2> find_meetings(const Workspace& work, const detail::BackwardArgs& args,
                                      cudaStream_t stream) {
  const int batch = work.entries.batch;
  const int heads = work.sheets[kQueries].heads;
  std::array<Meetings, 2> both;
  for (const Side side : {kQueries, kKeys}) {
    both[side] = {.rows = ceil_div(work.slots_of[side], kBlock),
                  .words = ceil_div(work.slots_of[opposite(side)], kBlock * kWarp),
                  .ranking = work.rankings[side]};
  }
  auto& [routes, turned] = both;
  routes.bits = args.route_bits;
  routes.batch_stride = args.route_batch_stride;
  turned.bits = work.turned_bits;
  turned.batch_stride = std::int64_t{heads} * turned.rows * turned.words;
  const std::int64_t warps = std::int64_t{batch} * heads * routes.words * turned.words;
  launch(turn_kernel, ceil_div<std::int64_t>(warps, kTurningWarps), kTurningWarps * kWarp, 0,
         stream, routes, turned, work.turned_bits, heads, warps);
  for (const Side side : {kQueries, kKeys}) {
    const Sheet& sheet = work.sheets[side];
    launch(rank_kernel, std::int64_t{batch} * sheet.heads, kRanks, 0, stream, both[side], batch,
           sheet.blocks / batch, heads / sheet.heads, work.rankings[side]);
  }
  return both;
}

}  // namespace fovea::cuda::backward

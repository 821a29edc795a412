// Writes each tile's itinerary from the routes of its query blocks, as one warp.
#include "cuda/attend/key_walk.hpp"
#include "cuda/attend/stretch.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

/// Goes through the key blocks, a lane to each, and finds their owners.
class Owners {
 public:
  FOVEA_INLINE Owners(const WalkParams& p, const Tile& tile) : routes_(p.routes) {
    // Each of the first lanes looks after one query block.
    if (lane() * kBlock >= tile.rows) return;
    bits_ = p.routes.row_bits(p.route_row(tile) + lane());
    left_ = max(p.routed_blocks(tile, lane()), 0);
  }

  /// Calls `use(block, owners)` with the whole warp, for each run of blocks that any route visits.
  FOVEA_INLINE void each(auto use) const {
    int left = left_;
    unsigned next = word_at(0);
    for (int word = 0; word < routes_.words(); ++word) {
      unsigned bits = next;
      next = word_at(word + 1);
      // A route's last blocks may hold no key that its queries can see.
      while (__popc(bits) > left) bits ^= 0x80000000U >> __clz(static_cast<int>(bits));
      left -= __popc(bits);
      unsigned owners = 0;
#pragma unroll
      for (int sharer = 0; sharer < kMostSharers; ++sharer) {
        owners |= (__shfl_sync(kAllLanes, bits, sharer) >> lane() & 1) << sharer;
      }
      if (any_lane(owners != 0)) use(word * kWarp + lane(), owners);
    }
  }

 private:
  [[nodiscard]] FOVEA_INLINE unsigned word_at(int word) const {
    return left_ > 0 && word < routes_.words() ? bits_[word] : 0;
  }

  const Routes& routes_;
  const std::uint32_t* bits_ = nullptr;
  int left_ = 0;
};

/// Counts the warp's blocks in `counts[owners]`. Returns how many with these owners came before.
FOVEA_INLINE int count(int* counts, unsigned owners) {
  const unsigned alike = __match_any_sync(kAllLanes, owners);
  const int rank = counts[owners] + __popc(alike & ((1U << lane()) - 1));
  __syncwarp();
  if (alike >> lane() == 1) counts[owners] = rank + 1;
  __syncwarp();
  return rank;
}

struct Params {
  WalkParams walk;
  int queries, heads_per_kv, head_dim;
  /// Without E4M3 values, one stretch spans the walk.
  bool stretches;
  const float* leans;
};

/// Writes the blocks of the routed steps, with their owners for flags. Returns how many there are.
FOVEA_INLINE int write_blocks(const WalkParams& p, const Tile& tile, Stop* stops) {
  __shared__ int blocks[kOwnerSets], placed[kOwnerSets];
  if (lane() < kOwnerSets) blocks[lane()] = placed[lane()] = 0;
  __syncwarp();
  const Owners routes(p, tile);
  routes.each([&](int /*block*/, unsigned owners) { count(blocks, owners); });
  const int odd = p.itineraries.step_blocks - 1;
  const Legs legs(blocks, p.itineraries.step_blocks);
  routes.each([&](int block, unsigned owners) {
    const int rank = count(placed, owners);
    if (owners == 0) return;
    legs.place(owners, rank, [&](int index, unsigned by) {
      stops[index >> odd].blocks[index & odd] = block;
      if ((index & odd) == 0) stops[index >> odd].flags = by;
    });
  });
  __syncwarp();
  if (const int index = lane() < kMostSharers ? legs.filler(lane()) : -1; index >= 0) {
    stops[index / 2].blocks[1] = stops[index / 2].blocks[0];
  }
  __syncwarp();
  return legs.steps();
}

/// Replaces a routed step's owners with its mask flags.
FOVEA_INLINE void flag_blocks(const WalkParams& p, const Tile& tile, Stop& stop) {
  const int diagonal = p.diagonal(p.keys.span(tile.batch), tile);
  unsigned flags = block_flags(p.keys, tile.batch, stop.blocks[0], diagonal);
  if (p.itineraries.step_blocks == 1) {
    stop.blocks[1] = flags >> kTrailingShift;
  } else {
    const bool filler = stop.blocks[1] == stop.blocks[0];
    flags |= filler ? kCut : block_flags(p.keys, tile.batch, stop.blocks[1], diagonal);
  }
  stop.flags = flags & kMaskFlags;
}

/// A proxy is hidden if its block was visited, or if it lies past the last.
FOVEA_INLINE void hide_proxies(const WalkParams& p, const Tile& tile, HiddenProxies* hidden) {
  for (int sharer = 0; sharer * kBlock < tile.rows; ++sharer) {
    const std::uint32_t* bits = p.routes.row_bits(p.route_row(tile) + sharer);
    const auto ballot = [&](int proxy) {
      return __ballot_sync(kAllLanes,
                           proxy >= p.proxies.tokens || Routes::has(bits, proxy * p.proxy_span));
    };
#pragma unroll 2
    for (int block = 0; block < p.itineraries.proxy_blocks; ++block) {
      const int proxy = block * kBlock + lane();
      hidden[block].from[sharer] = ballot(proxy) | std::uint64_t{ballot(proxy + kWarp)} << kWarp;
    }
  }
}

__global__ void __launch_bounds__(kWarp) itinerary_kernel(const __grid_constant__ Params params) {
  const WalkParams& p = params.walk;
  const Itineraries& all = p.itineraries;
  const int flat_head = static_cast<int>(blockIdx.x) / all.tiles;
  const int first_row = static_cast<int>(blockIdx.x) % all.tiles * all.sharers * kBlock;
  const Tile tile{.batch = flat_head / p.heads,
                  .head = flat_head % p.heads,
                  .first_row = first_row,
                  .rows = min(params.queries - first_row, all.sharers * kBlock),
                  .queries = params.queries};
  if (blockIdx.x == 0) *all.dealt = 0;
  hide_proxies(p, tile, all.hidden_of(blockIdx.x));
  Stop* stops = all.stops_of(blockIdx.x);
  const int routed_steps = write_blocks(p, tile, stops);
  const int stretch = params.stretches
                          ? stretch_of(params.leans, flat_head / params.heads_per_kv,
                                       padded_head_dim(params.head_dim), params.head_dim)
                          : static_cast<int>(detail::kMaxTokens);

  // Each of the first lanes counts one query block's steps. The proxies come last, for all.
  const int own_blocks = lane() * kBlock < tile.rows ? p.routed_blocks(tile, lane()) : -1;
  const int proxy_steps = all.proxy_blocks / all.step_blocks;
  const int own_steps =
      own_blocks < 0 ? Routes::kMalformed : ceil_div(own_blocks, all.step_blocks) + proxy_steps;
  const unsigned valid = __ballot_sync(kAllLanes, own_blocks >= 0);
  const int steps = valid == 0 ? 0 : routed_steps + proxy_steps;
  int own_index = 0, steps_through = 0;
  for (int first = 0; first < steps; first += kWarp) {
    const int index = first + lane();
    unsigned owners = index < steps ? valid : 0;
    const auto proxy = static_cast<std::uint16_t>((index - routed_steps) * all.step_blocks);
    Stop stop{.blocks = {proxy, static_cast<std::uint16_t>(all.step_blocks == 1 ? 0 : proxy + 1)},
              .flags = kProxies | kBiased};
    if (index < routed_steps) {
      stop = stops[index];
      owners = stop.flags;
      flag_blocks(p, tile, stop);
    }
#pragma unroll
    for (int sharer = 0; sharer < kMostSharers; ++sharer) {
      const bool own = (owners >> sharer & 1) != 0;
      const unsigned all_own = __ballot_sync(kAllLanes, own);
      const unsigned position = position_flags(
          __shfl_sync(kAllLanes, own_index, sharer) + __popc(all_own & ((1U << lane()) - 1)),
          __shfl_sync(kAllLanes, own_steps, sharer), stretch);
      stop.own_flags[sharer] = own ? stop.flags | position : kForeign;
      if (lane() != sharer || all_own == 0) continue;
      own_index += __popc(all_own);
      steps_through = first + kWarp - __clz(static_cast<int>(all_own));
    }
    if (index < steps) stops[index] = stop;
  }
  if (lane() >= kMostSharers) return;
  Itinerary& itinerary = all.of_tile[blockIdx.x];
  itinerary.steps = steps;
  itinerary.own_steps[lane()] = own_steps;
  itinerary.steps_after[lane()] = steps - steps_through;
}

}  // namespace

void write_itineraries(const detail::Problem& problem, const PreparedKv& kv, const Routing& routing,
                       cudaStream_t stream) {
  const Params params{.walk = walk_params(problem, {}, kv.keys, routing),
                      .queries = static_cast<int>(problem.q.tokens),
                      .heads_per_kv = static_cast<int>(problem.q.heads / problem.kv.heads),
                      .head_dim = static_cast<int>(problem.q.head_dim),
                      .stretches = problem.kv.quantized && problem.kv.pv == PvFormat::kFp8,
                      .leans = kv.quantized.leans};
  launch(itinerary_kernel, problem.q.batch * problem.q.heads * routing.itineraries.tiles, kWarp, 0,
         stream, params);
}

}  // namespace fovea::cuda

// Writes each tile's itinerary from the routes of its query blocks, as one warp.
#include "cuda/attend/key_walk.hpp"
#include "cuda/attend/stretch.cuh"
#include "cuda/route/legs.hpp"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

struct Params {
  WalkParams walk;
  int queries, heads_per_kv, head_dim;
  /// Without E4M3 values, one stretch spans the walk.
  bool stretches;
  const float* leans;
};

/// The routes of a tile's query blocks, as far as their queries can see.
class TileRoutes {
 public:
  FOVEA_INLINE TileRoutes(const WalkParams& p, const Tile& tile)
      : p_(p),
        bits_(p.routes.row_bits(p.route_row(tile))),
        end_(p.keys.span(tile.batch).end),
        diagonal_(p.diagonal(p.keys.span(tile.batch), tile)),
        valid_(__ballot_sync(kAllLanes,
                             lane() * kBlock < tile.rows && p.routed_blocks(tile, lane()) >= 0)) {}

  /// The query blocks that have rows and a well-formed route.
  [[nodiscard]] FOVEA_INLINE unsigned valid() const { return valid_; }
  [[nodiscard]] FOVEA_INLINE int diagonal() const { return diagonal_; }

  /// Calls `use(owners, word, bits)` with the whole warp, a lane to a word, for each set of owners.
  FOVEA_INLINE void each(auto use) const {
    for (int word = lane(); word - lane() < p_.routes.words(); word += kWarp) {
      unsigned routes[kMostSharers];
#pragma unroll
      for (int sharer = 0; sharer < kMostSharers; ++sharer) {
        const int seen =
            ceil_div(min(end_, diagonal_ + (sharer + 1) * kBlock - 1), kBlock) - 32 * word;
        const bool reads = (valid_ >> sharer & 1) != 0 && seen > 0;
        routes[sharer] =
            reads ? bits_[sharer * p_.routes.words() + word] & __funnelshift_lc(~0U, 0, seen) : 0;
      }
#pragma unroll
      for (unsigned owners = 1; owners < kOwnerSets; ++owners) {
        unsigned bits = ~0U;
#pragma unroll
        for (int sharer = 0; sharer < kMostSharers; ++sharer) {
          bits &= (owners >> sharer & 1) != 0 ? routes[sharer] : ~routes[sharer];
        }
        use(owners, word, bits);
      }
    }
  }

  /// A proxy is hidden if its block was visited, or if it lies past the last.
  FOVEA_INLINE void hide_proxies(HiddenProxies* hidden) const {
    // The struct's padding is written too, since it is copied.
    constexpr int kRows = sizeof(HiddenProxies) / sizeof(std::uint64_t);
    for (int i = lane(); i < 2 * kRows * p_.itineraries.proxy_blocks; i += kWarp) {
      const int sharer = i % kRows;
      const int word = i / kRows;
      const int proxies = (valid_ >> sharer & 1) != 0 ? max(p_.proxies.tokens - 32 * word, 0) : 0;
      const std::uint32_t* route = bits_ + sharer * p_.routes.words();
      std::uint32_t bits = ~__funnelshift_lc(~0U, 0, proxies);
      if (p_.proxy_span == 1 && proxies > 0) {
        bits |= route[word];
      } else {
        for (int bit = 0; bit < min(proxies, 32); ++bit) {
          bits |= (Routes::has(route, (32 * word + bit) * p_.proxy_span) ? 1U : 0U) << bit;
        }
      }
      reinterpret_cast<std::uint32_t*>(hidden + word / 2)[2 * sharer + word % 2] = bits;
    }
  }

 private:
  const WalkParams& p_;
  const std::uint32_t* bits_;
  int end_, diagonal_;
  unsigned valid_;
};

/// Lists the key blocks, leg after leg. Odd blocks fill their owners' legs from the end.
FOVEA_INLINE Legs list_blocks(const TileRoutes& routes, int step_blocks, std::uint16_t* list) {
  PerLeg blocks{};
  routes.each([&](unsigned owners, int /*word*/, unsigned bits) {
    blocks[owners] += warp_sum(static_cast<int>(__popc(bits)));
  });
  const Legs legs(blocks, step_blocks);
  PerLeg listed{};
  routes.each([&](unsigned owners, int word, unsigned bits) {
    int at = legs.start(owners) + listed[owners] + sum_before(__popc(bits));
    listed[owners] += warp_sum(static_cast<int>(__popc(bits)));
    for (; bits != 0 && at < legs.end(owners); bits &= bits - 1)
      list[at++] = 32 * word + lowest_bit(bits);
    if (bits == 0) return;
#pragma unroll
    for (unsigned owner = 1; owner < kOwnerSets; owner *= 2) {
      int later = 0;
#pragma unroll
      for (unsigned leg = 1; leg < kOwnerSets; ++leg) {
        later += leg > owners && (leg & owner) != 0 && legs.hands_over(leg, blocks[leg]) ? 1 : 0;
      }
      if ((owners & owner) != 0) list[legs.end(owner) - 1 - later] = 32 * word + lowest_bit(bits);
    }
  });
  __syncwarp();
  return legs;
}

/// A step's blocks and mask flags.
FOVEA_INLINE Stop routed_stop(const WalkParams& p, int batch, int diagonal,
                              const std::uint16_t* blocks, int count) {
  Stop stop{.blocks = {blocks[0], blocks[count - 1]}};
  unsigned flags = block_flags(p.keys, batch, blocks[0], diagonal);
  if (p.itineraries.step_blocks == 1) {
    stop.blocks[1] = flags >> kTrailingShift;
  } else {
    flags |= count == 1 ? kCut : block_flags(p.keys, batch, blocks[1], diagonal);
  }
  stop.flags = flags & kMaskFlags;
  return stop;
}

__global__ void __launch_bounds__(kWarp) itinerary_kernel(const __grid_constant__ Params params) {
  extern __shared__ std::uint16_t list[];
  const WalkParams& p = params.walk;
  const Itineraries& all = p.itineraries;
  const int flat_head = static_cast<int>(blockIdx.x) / all.tiles;
  const int first_row = static_cast<int>(blockIdx.x) % all.tiles * all.sharers * kBlock;
  const Tile tile{.batch = flat_head / p.heads,
                  .head = flat_head % p.heads,
                  .first_row = first_row,
                  .rows = min(params.queries - first_row, all.sharers * kBlock),
                  .queries = params.queries};
  const int stretch = params.stretches
                          ? stretch_of(params.leans, flat_head / params.heads_per_kv,
                                       padded_head_dim(params.head_dim), params.head_dim)
                          : static_cast<int>(detail::kMaxTokens);
  const TileRoutes routes(p, tile);
  routes.hide_proxies(all.hidden_of(blockIdx.x));
  const Legs legs = list_blocks(routes, all.step_blocks, list);

  // The proxies come last, for all.
  const int proxy_steps = routes.valid() == 0 ? 0 : all.proxy_blocks / all.step_blocks;
  const int steps = legs.steps() + proxy_steps;
  Itinerary& itinerary = all.of_tile[blockIdx.x];
  if (lane() < kMostSharers) {
    const bool valid = (routes.valid() >> lane() & 1) != 0;
    itinerary.own_steps[lane()] =
        valid ? legs.steps(1U << lane()) + proxy_steps : Routes::kMalformed;
    itinerary.steps = itinerary.steps_after[lane()] = steps;
    if (blockIdx.x == 0) *all.dealt = 0;
  }
  __syncwarp();
  for (int number = lane(); number < steps; number += kWarp) {
    const int past = number - legs.steps();
    const auto proxy = static_cast<std::uint16_t>(past * all.step_blocks);
    Legs::Place place{.owners = routes.valid(), .index = number};
    Stop stop{.blocks = {proxy, static_cast<std::uint16_t>(all.step_blocks == 1 ? 0 : proxy + 1)},
              .flags = kProxies | kBiased};
    if (past < 0) {
      place = legs.place(number);
      stop = routed_stop(p, tile.batch, routes.diagonal(), list + place.first, place.blocks);
    }
#pragma unroll
    for (int sharer = 0; sharer < kMostSharers; ++sharer) {
      const int routed = legs.steps(1U << sharer);
      const unsigned position = position_flags(past < 0 ? place.own_index[sharer] : routed + past,
                                               routed + proxy_steps, stretch);
      const bool own = (place.owners >> sharer & 1) != 0;
      stop.own_flags[sharer] = own ? stop.flags | position : kForeign;
      if (own && (position & kLastStep) != 0)
        itinerary.steps_after[sharer] = steps - 1 - place.index;
    }
    all.stops_of(blockIdx.x)[place.index] = stop;
  }
}

}  // namespace

void write_itineraries(const detail::Problem& problem, const PreparedKv& kv, const Routing& routing,
                       cudaStream_t stream) {
  const Itineraries& all = routing.itineraries;
  const Params params{.walk = walk_params(problem, {}, kv.keys, routing),
                      .queries = static_cast<int>(problem.q.tokens),
                      .heads_per_kv = static_cast<int>(problem.q.heads / problem.kv.heads),
                      .head_dim = static_cast<int>(problem.q.head_dim),
                      .stretches = problem.kv.quantized && problem.kv.pv == PvFormat::kFp8,
                      .leans = kv.quantized.leans};
  const auto list_bytes = [](std::int64_t blocks) {
    return static_cast<int>((blocks + 2 * Itineraries::kSpareStops) * sizeof(std::uint16_t));
  };
  reserve_shared_memory(reinterpret_cast<const void*>(itinerary_kernel),
                        list_bytes(detail::kMaxSparseBlocks));
  launch(itinerary_kernel, problem.q.batch * problem.q.heads * all.tiles, kWarp,
         list_bytes(routing.routes.key_blocks), stream, params);
}

}  // namespace fovea::cuda

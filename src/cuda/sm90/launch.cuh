// Fills in the kernel's parameters and launches it.
#pragma once

#include <algorithm>

#include "cuda/attend/routed_walk.cuh"
#include "cuda/sm90/exact.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/mixed.cuh"
#include "cuda/sm90/quantized.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {

inline ExactOperands exact_operands(const Call& call) {
  const detail::Problem& problem = call.problem;
  const detail::Sequences& sequences = problem.sequences;
  const bool mapped = sequences.ragged() && problem.kv.in_place;
  const detail::Shape kv = mapped ? sequences.pool : shape_of(problem.kv);
  const detail::Shape proxies = with_tokens(kv, call.routing.proxies.keys.tokens);
  const bool paged = call.args.k_map.table != nullptr;
  const int box_keys = paged ? std::min(static_cast<int>(kv.tokens), kBlock) : kBlock;
  // Under a key mask, routes lead to a copy. VSA's partial tiles then load only their tokens.
  const bool trimmed =
      variant_of(problem) == Variant::kRouted && call.kv.keys.flags != nullptr && kv.tokens > 0;
  const auto map_of = [&](const View& view) {
    return trimmed ? trimming_map(view, kv) : tensor_map(view, kv, box_keys);
  };
  return {.q = tensor_map(call.args.q, stored_queries(problem)),
          .k = map_of(call.args.k),
          .v = map_of(call.args.v),
          .k_proxies = tensor_map(call.routing.k_means, proxies),
          .v_proxies = tensor_map(call.routing.v_means, proxies),
          .k_map = call.args.k_map,
          .v_map = call.args.v_map,
          .mapped = mapped,
          .box_keys = box_keys,
          .trimmed_heads = trimmed ? static_cast<int>(kv.heads) : 0,
          .scale = softmax_scale(problem, call.args)};
}

/// Whether thread blocks may share a tile's rows. They must then all walk the same keys.
inline bool shares_tiles(const Call& call, const Tiling& tiling) {
  const detail::Problem& problem = call.problem;
  return tiling.can_team() && !problem.causal && problem.window == Window{} &&
         !problem.sequences.ragged() && call.division.splits == 1;
}

template <class Format, class Modifier>
void launch_loop(Call call, const typename Format::Operands& operands) {
  constexpr Tiling kTiling = Format::kTiling;
  // With fewer, a head's partial tile would cost more than a team saves.
  constexpr std::int64_t kLeastTeamQueries = 4096;
  using Walk =
      std::conditional_t<kTiling.routed(), RoutedWalk<kTiling.blocks>, RangeWalk<kTiling.blocks>>;
  const bool shared = shares_tiles(call, kTiling);
  const int members = shared && call.problem.q.tokens >= kLeastTeamQueries ? 2 : 1;
  call.division.tile_rows *= members;
  auto params = loop_params(call, operands);
  Schedule& schedule = params.schedule;
  const int tiles = schedule.tiles;
  schedule.members = members;
  // Along routes the GPU deals out the tiles itself. They then start in order, whatever their
  // lengths, so those that run together want the keys of one head, which just fit the L2 cache.
  schedule.teams = kTiling.routed() ? tiles : std::min(tiles, call.multiprocessors / multicast);
  schedule.paired = call.problem.causal && tiles >= 4 * schedule.teams;
  if (const int left = tiles % std::max(schedule.teams, 1); shared && left > 0) {
    schedule.first_shared = tiles - left;
    schedule.last_teams = std::min(schedule.teams / left, kTiling.groups);
  }
  launch_loop_kernel(attend_kernel<Format, Walk, Modifier>, kThreads<Format>,
                     sizeof(SharedMemory<Format>), call.stream, params);
}

/// Launches the variant that a call needs of `Format<tiling>`, where `Tiles` gives the tilings.
template <template <Tiling> class Format, auto Tiles, class Operands>
void launch_variant(const Call& call, const Operands& operands) {
  with_variant<std::is_same_v<Operands, QuantizedOperands>>(
      call.problem, [&]<int D, Variant V, class Modifier>() {
        launch_loop<Format<Tiles(D, V)>, Modifier>(call, operands);
      });
}

template <DType Type>
struct ExactOf {
  template <Tiling Tiles>
  using Format = Exact<std::conditional_t<Type == DType::kFloat16, __half, __nv_bfloat16>, Tiles>;
};

template <QkFormat Kind>
struct QuantizedOf {
  template <Tiling Tiles>
  using Format = Quantized<Kind, Tiles>;
  template <Tiling Tiles>
  using MixedFormat = Mixed<Kind, Tiles>;
};

template <DType Type>
void attend_exact(const Call& call) {
  launch_variant<ExactOf<Type>::template Format, exact_tiling>(call, exact_operands(call));
}

template <QkFormat Kind>
void attend_quantized(const Call& call) {
  launch_variant<QuantizedOf<Kind>::template Format, quantized_tiling>(call,
                                                                       quantized_operands(call));
}

template <QkFormat Kind>
void attend_mixed(const Call& call) {
  launch_variant<QuantizedOf<Kind>::template MixedFormat, mixed_tiling>(call,
                                                                        quantized_operands(call));
}

}  // namespace fovea::cuda::sm90

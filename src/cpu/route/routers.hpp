// Each router fills one tile's route: a flag for each key block, set if it is computed exactly.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/prepare/pool.hpp"

namespace fovea::cpu {

using Route = std::span<std::uint8_t>;

/// Returns false, and clears the route, if the tile's BSR row is malformed.
bool route_pattern(const TileJob& job, const detail::PatternView& pattern, Route route);

/// VSA (arXiv 2505.13389). `scores` and `spare` have room for a float per block. The former keeps
/// the coarse scores.
void route_vsa(const TileJob& job, const BlockMeans& means, float* scores, float* spare,
               Route route);
/// VSA's coarse term: attention to the mean values, with the scores that `route_vsa` left.
Row coarse_attention(const TileJob& job, const BlockMeans& means, std::span<const float> scores);

/// Sol-Attn (arXiv 2607.24027). `scores` has room for a float per block.
void route_sol(const TileJob& job, const BlockMeans& means, float* scores, Route route);

}  // namespace fovea::cpu

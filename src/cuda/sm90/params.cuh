// What the Hopper attention kernel is launched with.
#pragma once

#include <cuda.h>

#include "cuda/attend/params.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {

struct ExactOperands {
  /// Boxes of 64 channels by 64 tokens, at (channel, token, head, batch entry or page).
  CUtensorMap q, k, v, k_proxies, v_proxies;
  detail::KeyMap k_map, v_map;
  /// K and V are packed or paged. Their boxes then have `box_keys` tokens, and lie within a page.
  bool mapped;
  int box_keys;
  /// If positive, `k` and `v` are `trimming_map`s with this many heads.
  int trimmed_heads;
  Factor scale;
};

template <Tiling Tiles>
FOVEA_INLINE bool of_proxies(const Step<Tiles.blocks>& step) {
  return Tiles.routed() && (step.flags & kProxies) != 0;
}

}  // namespace fovea::cuda::sm90

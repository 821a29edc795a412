// What the backward pass keeps in device memory, and how its sweeps are shared out.
#pragma once

#include "cuda/backward/sweep.hpp"
#include "cuda/carver.hpp"

namespace fovea::cuda::backward {

/// Whether one sweep gives all gradients, with five products to a pair of blocks. Otherwise two
/// sweeps take seven, and add in a fixed order. Along routes the two are faster, since a tile of
/// one block would have twice the additions to memory for each product.
constexpr bool takes_one_sweep(const detail::Problem& problem) {
  return !problem.deterministic && !is_sparse(problem);
}

struct Workspace {
  Workspace(const detail::Problem& problem, int multiprocessors, Carver& carver);

  /// Of each side of a batch entry, at most.
  std::array<int, 2> slots_of{};
  Entries entries;
  Keys keys;
  std::array<Sheet, 2> sheets;
  Magnitudes* magnitudes = nullptr;
  Slots slots;
  std::array<Shares, 2> shares;
  float* query_sums = nullptr;
  /// The routes, with a row for each block of keys.
  std::uint32_t* turned_bits = nullptr;
  std::array<int*, 2> rankings{};
};

/// VSA's coarse term, which is dense attention among the means of the tiles.
struct CoarseWorkspace {
  CoarseWorkspace(const detail::Problem& fine, Carver& carver);

  detail::Problem problem;
  /// `d_out` and the three gradients are divided by the slots of a tile, which keeps them in range.
  detail::View q, k, v, out, d_out, dq, dk, dv;
  detail::LseView lse;
};

}  // namespace fovea::cuda::backward

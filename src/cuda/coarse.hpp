// VSA's coarse term, which is dense attention among the means of its tiles.
#pragma once

#include <cmath>

#include "cuda/loop.hpp"

namespace fovea::cuda {

/// With this many rows of means for queries.
inline detail::Problem coarse_problem(const detail::Problem& fine, int rows) {
  return {.kv = {.batch = fine.kv.batch,
                 .tokens = fine.sparse.key_blocks(fine.kv.tokens),
                 .heads = fine.kv.heads,
                 .head_dim = fine.kv.head_dim,
                 .dtype = fine.kv.dtype,
                 .in_place = true},
          .q = with_tokens(fine.q, rows),
          .scale = 1 / std::sqrt(static_cast<float>(fine.q.head_dim)),
          .q_in_place = true};
}

inline void attend_among_means(const detail::Problem& problem, const detail::View& q,
                               const detail::View& k, const detail::View& v,
                               const detail::Result& result, const Family& family,
                               int multiprocessors, cudaStream_t stream) {
  detail::AttendArgs args;
  args.q = q;
  args.k = k;
  args.v = v;
  args.result = result;
  family.attend({.problem = problem,
                 .args = args,
                 .kv = PreparedKv(problem.kv, {}, nullptr),
                 .scratch = Scratch(problem, nullptr),
                 .division = family.divide(problem),
                 .multiprocessors = multiprocessors,
                 .stream = stream});
}

}  // namespace fovea::cuda

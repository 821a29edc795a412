// What an attention loop of any family is launched with.
#pragma once

#include "cuda/attend/masked_walk.hpp"
#include "cuda/attend/modifiers.cuh"
#include "cuda/attend/routed_walk.hpp"
#include "cuda/attend/schedule.hpp"
#include "cuda/attend/skip.cuh"
#include "cuda/finish/store.cuh"
#include "cuda/loop.hpp"

namespace fovea::cuda {

template <class Operands>
struct Params {
  Operands operands;
  Schedule schedule;
  WalkParams walk;
  ModifierParams modifier;
  StoreParams store;
};

inline StoreParams store_params(const LoopInput& in) {
  const std::int64_t head_dim = in.problem.q.head_dim;
  const View& out = in.args.result.out;
  const Gates& gates = in.routing.gates;
  return {.result = in.args.result,
          .head_dim = static_cast<int>(head_dim),
          .vectorized = detail::element_bytes(out.dtype) == 2 && is_vectorized(out, head_dim, 8),
          .scale = {in.problem.out_scale, in.args.out_factor},
          .sinks = in.args.sinks,
          .split_tokens = static_cast<int>(in.division.rows(in.problem)),
          .order = in.scratch.order,
          .gates = {.gates = gates,
                    .vectorized = is_vectorized(gates.coarse_gate, head_dim, 8) &&
                                  is_vectorized(gates.fine_gate, head_dim, 8),
                    .vectorized_ungated = is_vectorized(gates.ungated, head_dim, 8)}};
}

template <class Operands>
Params<Operands> loop_params(const LoopInput& in, const Operands& operands,
                             const Schedule& schedule) {
  return {
      .operands = operands,
      .schedule = schedule,
      .walk = walk_params(in.problem, schedule.division, in.kv.keys, in.routing, in.scratch.mask),
      .modifier = modifier_params(in),
      .store = store_params(in)};
}

template <Variant V>
using ModifierOf = Switch<V, Case<Variant::kPlain, Unmodified>, Case<Variant::kGeneral, General>,
                          Case<Variant::kSkip, SkipVote>, Case<Variant::kRouted, Unmodified>>;

/// Launches the schedule's clusters. A tail need not wait for the end of the launch ahead of it.
template <class P>
void launch_loop_kernel(void (*kernel)(P), int threads, int shared_bytes, cudaStream_t stream,
                        const P& params) {
  const auto cluster_size = static_cast<unsigned>(params.schedule.cluster_size);
  if (params.schedule.clusters == 0) return;
  reserve_shared_memory(reinterpret_cast<const void*>(kernel), shared_bytes);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster_size, 1, 1};
  }
  if (params.schedule.division.rows_after > 0) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{
      .gridDim = dim3(params.schedule.clusters * cluster_size, params.schedule.waves),
      .blockDim = threads,
      .dynamicSmemBytes = static_cast<std::size_t>(shared_bytes),
      .stream = stream,
      .attrs = attributes.data(),
      .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

}  // namespace fovea::cuda

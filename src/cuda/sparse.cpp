#include "cuda/sparse.hpp"

#include <variant>

#include "cuda/coarse.hpp"
#include "cuda/runtime.hpp"
#include "cuda/stages.hpp"

namespace fovea::cuda::routed {
namespace {

using detail::Problem;
using detail::Task;
using detail::View;

/// Finds the token in each slot, which keys there are, and the weights of the proxies.
void place_keys(const RoutedWorkspace& work, const Task& task, cudaStream_t stream) {
  const Problem& problem = work.slotted;
  const Keys& keys = work.kv.keys;
  const auto batch = static_cast<int>(problem.kv.batch);
  if (problem.sparse.order.by_content()) {
    order_by_content(work.clusters, task, keys.spans, stream);
  } else {
    if (keys.order.exists()) order_slots(problem.sparse.order, keys, stream);
    if (keys.spans != nullptr) route_keys(keys, batch, task.keys, stream);
  }
  weigh_proxies(keys, work.routing.proxies, batch, problem.sparse.masked_proxies, stream);
}

/// The pass over K and V that comes before routing and quantising.
void pool_keys(const RoutedWorkspace& work, const Task& task, cudaStream_t stream) {
  const Problem& problem = work.slotted;
  const Routing& routing = work.routing;
  const QuantizedKv& quantized = work.kv.quantized;
  const bool means = problem.sparse.means;
  const bool derived = problem.sparse.derives_means();
  if (means || problem.kv.quantized || !problem.kv.in_place) {
    pool_kv(problem.kv, task.keys.k, task.keys.v, work.kv.keys,
            {.k_copy = work.kv.k,
             .v_copy = work.kv.v,
             .k_means = means && !derived ? routing.k_means : View{},
             .v_means = means && !derived ? routing.v_means : View{},
             .partial_k = work.partial.k,
             .partial_v = work.partial.v,
             .shares = work.clusters.shares,
             .summaries = quantized.summaries,
             .runs = quantized.runs},
            stream);
  }
  if (problem.sparse.proxies == detail::Sparsity::Proxies::kGiven) {
    // The caller's proxies may lie outside V's range, which sets its scale.
    const std::int64_t after_keys =
        std::int64_t{work.kv.keys.blocks} * padded_head_dim(problem.kv.head_dim);
    pool_kv(problem.kv, task.sparse.k_summary, task.sparse.v_summary, routing.proxies.keys,
            {.k_copy = routing.k_means,
             .v_copy = routing.v_means,
             .summaries = problem.kv.quantized ? quantized.summaries + after_keys : nullptr,
             .runs = quantized.runs,
             .range_only = true},
            stream);
  }
}

void attend_coarse(const RoutedWorkspace& work, const Family& family, int multiprocessors,
                   cudaStream_t stream) {
  const Routing& routing = work.routing;
  attend_among_means(coarse_problem(work.slotted, routing.routes.query_blocks),
                     work.rounded_q_means, routing.k_means, routing.v_means,
                     {routing.gates.coarse, {}}, family, multiprocessors, stream);
}

void keep_routes(const RoutedWorkspace& work, const detail::SparseArgs& to, cudaStream_t stream) {
  const Routes& routes = work.routing.routes;
  const detail::Shape& q = work.slotted.q;
  const std::size_t bytes = sizeof(std::uint32_t) * q.heads * routes.query_blocks * routes.words();
  for (std::int64_t batch = 0; bytes > 0 && batch < q.batch; ++batch) {
    check(cudaMemcpyAsync(to.route_bits + batch * to.route_batch_stride,
                          routes.row_bits(batch * q.heads * routes.query_blocks), bytes,
                          cudaMemcpyDeviceToDevice, stream),
          "copying the routes");
  }
}

}  // namespace

RoutedWorkspace loop_workspace(const Problem& problem, const Family& family, void* prepared,
                               void* scratch) {
  RoutedWorkspace work(problem, prepared, scratch);
  const Kernel kernel = family.kernel_for(work.slotted);
  const int step_blocks = problem.sparse.routes_only ? 0 : family.shared_step_blocks(kernel);
  if (step_blocks > 0)
    carve_itineraries(work, family.tile_rows(kernel) / kBlock, step_blocks, scratch);
  return work;
}

void prepare(const Task& task, cudaStream_t stream) {
  const RoutedWorkspace work(task);
  const KvFormat& format = work.slotted.kv;
  const Routing& routing = work.routing;
  place_keys(work, task, stream);
  pool_keys(work, task, stream);
  const bool derived = work.slotted.sparse.derives_means();
  const QueryPooling queries{.copy = work.scratch.q,
                             .means = derived ? work.partial.q : work.q_means,
                             .rounded_means = derived ? View{} : work.rounded_q_means,
                             .parts = work.clusters.sides[Clusters::kQueries].parts};
  if (!format.quantized) {
    if (queries.means.data == nullptr && queries.copy.data == nullptr) return;
    return pool_q(work.slotted, task.args.q, work.scratch.order, queries, stream);
  }
  combine_summaries(format, work.kv, stream);
  quantize_kv(format, task.keys, work.kv.keys, work.kv.quantized, {}, stream);
  quantize_kv(format, {.k = routing.k_means, .v = routing.v_means}, routing.proxies.keys,
              routing.proxies.quantized, {}, stream);
  quantize_q(work.slotted, task.args, work.kv, work.scratch, stream, queries);
}

void route(const Task& task, cudaStream_t stream) {
  const RoutedWorkspace work(task);
  const detail::Sparsity& sparse = task.problem.sparse;
  if (sparse.derives_means()) derive_means(work, stream);
  std::visit([&](const auto& router) { find_routes(router, work, task, stream); }, sparse.router);
  if (sparse.derives_means()) spread_routes(work, stream);
  if (task.sparse.routes != nullptr) {
    write_routes(work.slotted, work.routing.routes, task.sparse.routes, stream);
  }
}

void attend(const Task& task, const Family& family, int multiprocessors, cudaStream_t stream) {
  RoutedWorkspace work =
      loop_workspace(task.problem, family, task.keys.prepared, task.args.scratch);
  const Problem& slotted = work.slotted;
  if (slotted.sparse.coarse) attend_coarse(work, family, multiprocessors, stream);
  if (work.routing.itineraries.sharers > 0)
    write_itineraries(slotted, work.kv, work.routing, stream);

  detail::AttendArgs args = task.args;
  args.q = slotted.q_in_place ? args.q : work.scratch.q;
  args.k = slotted.kv.in_place ? task.keys.k : work.kv.k;
  args.v = slotted.kv.in_place ? task.keys.v : work.kv.v;
  work.routing.gates.coarse_gate = task.sparse.gate;
  work.routing.gates.fine_gate = task.sparse.fine_gate;
  work.routing.gates.ungated = task.sparse.ungated;
  family.attend({.problem = slotted,
                 .args = args,
                 .kv = work.kv,
                 .scratch = work.scratch,
                 .division = family.divide(slotted),
                 .multiprocessors = multiprocessors,
                 .stream = stream,
                 .routing = work.routing});
  if (task.sparse.route_bits != nullptr) keep_routes(work, task.sparse, stream);
}

void pool(const Task& task, cudaStream_t stream) {
  const RoutedWorkspace work(task);
  place_keys(work, task, stream);
  write_means(work.slotted, task.keys.k, work.kv.keys, task.sparse, stream);
}

void order(const Task& task, cudaStream_t stream) {
  const Problem& problem = task.problem;
  const detail::Ordering& ordering = problem.sparse.order;
  SlotOrder queries;
  SlotOrder keys;
  if (ordering.by_content()) {
    const RoutedWorkspace work(task);
    order_by_content(work.clusters, task, nullptr, stream);
    queries = work.scratch.order;
    keys = work.kv.keys.order;
  }
  write_order(ordering, queries, problem.q, task.sparse.query_order, stream);
  write_order(ordering, keys, shape_of(problem.kv), task.sparse.key_order, stream);
}

}  // namespace fovea::cuda::routed

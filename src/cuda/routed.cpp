#include "cuda/routed.hpp"

#include "cuda/carver.hpp"

namespace fovea::cuda {
namespace {

using detail::ceil_div;
using detail::Ordering;
using detail::Problem;
using detail::Shape;
using detail::Sparsity;

Problem in_slots(Problem problem) {
  const Ordering& order = problem.sparse.order;
  const bool reordered = !order.is_native();
  KvFormat& kv = problem.kv;
  problem.q.tokens = order.slots(problem.q.tokens);
  kv.tokens = order.slots(kv.tokens);
  if (order.pads() || (reordered && kv.has_lengths)) kv.key_mask = KeyMask::kBoolean;
  if (order.by_content()) {
    // That order puts the padding last.
    kv.has_lengths = kv.key_mask != KeyMask::kNone;
    kv.key_mask = KeyMask::kNone;
  }
  // A walk along routes clears no values, so dropped keys must be zeros in a copy.
  kv.in_place = kv.in_place && !reordered && !kv.has_lengths && kv.key_mask == KeyMask::kNone;
  problem.q_in_place = problem.q_in_place && !reordered;
  if (problem.sparse.routes_only) {
    kv.quantized = false;
    kv.in_place = problem.q_in_place = true;
  }
  return problem;
}

/// Pooling summarises each block of keys, and each block of the caller's own proxies.
int pooled_runs(const Problem& problem) {
  const Sparsity& sparse = problem.sparse;
  const int given =
      sparse.proxies == Sparsity::Proxies::kGiven ? sparse.proxy_count(problem.kv.tokens) : 0;
  const auto slots = static_cast<int>(sparse.order.slots(problem.kv.tokens));
  return ceil_div(slots, kBlock) + ceil_div(given, kBlock);
}

}  // namespace

RoutedWorkspace::RoutedWorkspace(const Problem& problem, void* prepared, void* buffer)
    : slotted(in_slots(problem)),
      kv(slotted.kv, {}, prepared, pooled_runs(problem)),
      scratch(slotted, buffer) {
  const Sparsity& sparse = problem.sparse;
  const DType dtype = problem.kv.dtype;
  const std::int64_t heads = problem.q.batch * problem.q.heads;
  Carver carver(buffer, scratch.bytes);
  if (sparse.order.by_content()) {
    clusters = carve_clusters(problem, carver);
    scratch.order = clusters.sides[Clusters::kQueries].slots();
    kv.keys.order = clusters.sides[Clusters::kKeys].slots();
  } else if (!sparse.order.is_native()) {
    scratch.order = kv.keys.order = {carver.take<int>(slotted.kv.tokens)};
  }

  const auto carve_routes = [&](int query_blocks, int key_blocks) {
    Routes carved{.query_blocks = query_blocks, .key_blocks = key_blocks};
    carved.bits = carver.take<std::uint32_t>(heads * query_blocks * carved.words());
    carved.counts = carver.take<int>(heads * query_blocks);
    return carved;
  };
  const int query_blocks = ceil_div(static_cast<int>(slotted.q.tokens), kBlock);
  chosen = routing.routes = carve_routes(query_blocks, kv.keys.blocks);

  const bool has_proxies = sparse.proxies != Sparsity::Proxies::kNone;
  const Shape pooled_kv = with_tokens(shape_of(problem.kv), sparse.key_blocks(problem.kv.tokens));
  if (sparse.means || has_proxies) {
    routing.k_means = carver.aligned_copy(pooled_kv, dtype);
    routing.v_means = carver.aligned_copy(pooled_kv, dtype);
  }
  if (sparse.means) {
    const Shape q_by_block = with_tokens(problem.q, query_blocks);
    if (sparse.derives_means()) {
      chosen =
          carve_routes(sparse.query_blocks(problem.q.tokens), sparse.key_blocks(problem.kv.tokens));
      const Shape kv_by_block = with_tokens(pooled_kv, kv.keys.blocks);
      partial.q = carver.aligned_copy(q_by_block, DType::kFloat32);
      partial.k = carver.aligned_copy(kv_by_block, DType::kFloat32);
      if (sparse.coarse) partial.v = carver.aligned_copy(kv_by_block, DType::kFloat32);
    }
    if (sparse.order.kind != Ordering::Kind::kMeans) {
      q_means = carver.aligned_copy(with_tokens(problem.q, chosen.query_blocks), DType::kFloat32);
    }
    scores = carver.take<float>(std::int64_t{router_blocks(heads, chosen)} * kRouterRows *
                                padded_score_row(chosen.key_blocks));
    const std::int64_t channels = pooled_kv.batch * pooled_kv.heads * routing.k_means.token_stride;
    if (sparse.variances) variances = carver.take<float>(channels);
    if (sparse.centred) partial.centres = carver.take<float>(channels);
    if (sparse.coarse) {
      rounded_q_means = carver.aligned_copy(q_by_block, dtype);
      routing.gates.coarse = carver.aligned_copy(q_by_block, DType::kFloat32);
    }
  }

  Proxies& proxies = routing.proxies;
  proxies.keys.tokens = sparse.proxy_count(problem.kv.tokens);
  proxies.keys.blocks = ceil_div(proxies.keys.tokens, kBlock);
  proxies.keys.bias = carver.take<float>(problem.q.batch * proxies.keys.blocks * kBlock);
  proxies.biases = sparse.order.by_content() ? clusters.biases : proxies.keys.bias;
  proxies.heads = sparse.order.by_content() ? static_cast<int>(problem.kv.heads) : 0;
  proxies.span = sparse.key_block_size / kBlock;
  if (has_proxies && slotted.kv.quantized) {
    proxies.quantized = kv.quantized;
    proxies.quantized.inverse_magnitudes = nullptr;
    proxies.quantized.k = carver.quantized_rows(pooled_kv);
    proxies.quantized.v = carver.quantized_values(pooled_kv, problem.kv.pv);
  }
  scratch_bytes = carver.size();
}

void carve_itineraries(RoutedWorkspace& work, int sharers, int step_blocks, void* buffer) {
  const Routes& routes = work.routing.routes;
  Itineraries& all = work.routing.itineraries;
  all = {.sharers = sharers,
         .step_blocks = step_blocks,
         .tiles = ceil_div(routes.query_blocks, sharers),
         .proxy_blocks = detail::round_up(work.routing.proxies.keys.blocks, step_blocks)};
  all.most_stops = (routes.key_blocks + all.proxy_blocks) / step_blocks + Itineraries::kSpareStops;
  const std::int64_t tiles = work.slotted.q.batch * work.slotted.q.heads * all.tiles;
  Carver carver(buffer, work.scratch_bytes);
  all.of_tile = carver.take<Itinerary>(tiles);
  all.stops = carver.take<Stop>(tiles * all.most_stops);
  all.hidden = carver.take<HiddenProxies>(tiles * all.proxy_blocks);
  all.dealt = carver.take<unsigned>(1);
  work.scratch_bytes = carver.size();
}

}  // namespace fovea::cuda

// What a sparse call keeps in device memory, beside the prepared blocks of a dense one.
#pragma once

#include "cuda/order/clusters.hpp"
#include "cuda/route/itinerary.hpp"

namespace fovea::cuda {

/// For each block of queries, the key blocks that it visits.
struct Routes {
  static constexpr int kMalformed = -1;

  int query_blocks = 0, key_blocks = 0;
  /// [head][query block][words()]: bit r of word w is key block 32w + r.
  std::uint32_t* bits = nullptr;
  /// [head][query block]: how many of a row's blocks, from its first, hold a key that it can see.
  /// `kMalformed` makes its results NaN.
  int* counts = nullptr;

  [[nodiscard]] FOVEA_HOST_DEVICE int words() const { return detail::ceil_div(key_blocks, 32); }
  [[nodiscard]] FOVEA_HOST_DEVICE std::uint32_t* row_bits(std::int64_t row) const {
    return bits + row * words();
  }
  static FOVEA_HOST_DEVICE bool has(const std::uint32_t* row_bits, int block) {
    return ((row_bits[block / 32] >> (block % 32)) & 1) != 0;
  }
};

/// A second, short sequence of keys: one to stand in for each block that is not visited.
struct Proxies {
  /// Has no tokens if there are no proxies. A proxy's bias is log2 of the keys it stands for.
  Keys keys;
  /// What the softmax adds instead, in the same layout but with this many heads to a batch entry.
  /// With 0 heads it is those biases.
  const float* biases = nullptr;
  int heads = 0;
  /// Key blocks to a proxy.
  int span = 1;
  /// Shares its means and value scales with the real keys.
  QuantizedKv quantized;
};

/// A gated output is `coarse_gate * coarse + fine_gate * attention`. Null `data` is absent.
struct Gates {
  detail::View coarse_gate, fine_gate;
  /// fp32, with a token for each query block.
  detail::View coarse;
  /// Receives the attention itself, for a backward pass.
  detail::View ungated;
};

/// What the attention loop needs to follow routes.
struct Routing {
  Routes routes;
  Proxies proxies;
  Itineraries itineraries;
  /// The mean key and value of each of the method's blocks, with a token for each.
  detail::View k_means, v_means;
  Gates gates;
};

/// What a method's means are derived from: see `Sparsity::derives_means`. Null `data` is absent.
struct PartialMeans {
  /// fp32, with a token for every `kBlock` slots.
  detail::View q, k, v;
  /// [head][channel]: the mean of all keys.
  float* centres = nullptr;
};

/// The routers score this many query blocks at a time, in each of at most this many thread blocks.
constexpr int kRouterRows = 24;
constexpr int kRouterBlocks = 264;

/// Rows of block scores are padded, so that a warp reads them four to a lane.
FOVEA_HOST_DEVICE constexpr int padded_score_row(int key_blocks) {
  return detail::round_up(key_blocks, 128);
}

/// The parts of the workspace of a call that follows routes. With null buffers only `slotted` and
/// the sizes mean anything.
struct RoutedWorkspace {
  RoutedWorkspace(const detail::Problem& problem, void* prepared, void* buffer);
  explicit RoutedWorkspace(const detail::Task& task)
      : RoutedWorkspace(task.problem, task.keys.prepared, task.args.scratch) {}

  /// The problem as the loop sees it: tokens in their slots, with padding masked.
  detail::Problem slotted;
  PreparedKv kv;
  Scratch scratch;
  Routing routing;
  /// If the order is by content.
  Clusters clusters{};
  /// What a router by means writes, in the method's own blocks. Unless those are wider than
  /// `kBlock`, it is `routing.routes`.
  Routes chosen;
  /// The mean of each of the method's query blocks, in fp32, unless Q holds means.
  detail::View q_means;
  /// For a coarse term: the same in 16 bits, but with a token for every `kBlock` slots.
  detail::View rounded_q_means;
  /// If the method's means are derived.
  PartialMeans partial;
  /// [router thread block][kRouterRows][padded_score_row]
  float* scores = nullptr;
  /// [head][channel]: the variance of the mean keys.
  float* variances = nullptr;
  /// Of all but `kv`.
  std::size_t scratch_bytes = 0;
};

/// Lays the itineraries out after the rest of the scratch, and adds them to `work`.
void carve_itineraries(RoutedWorkspace& work, int sharers, int step_blocks, void* buffer);

/// How many thread blocks the routers run for this many heads, counted over batch entries.
inline int router_blocks(std::int64_t heads, const Routes& routes) {
  const std::int64_t groups = heads * detail::ceil_div(routes.query_blocks, kRouterRows);
  return static_cast<int>(groups < kRouterBlocks ? groups : kRouterBlocks);
}

}  // namespace fovea::cuda

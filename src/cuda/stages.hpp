// The stages around the attention loop, which every GPU family shares. Each queues kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "cuda/routed.hpp"

namespace fovea::cuda {

/// Fills `keys` from the lengths and the key mask. A bad length or page makes a span invalid.
void route_keys(const Keys& keys, int batch, const detail::PrepareArgs& args, cudaStream_t stream);

/// Fills `shelf` from the requests' spans. A request that finds no room becomes invalid.
void shelve_keys(const Shelf& shelf, KeySpan* spans, cudaStream_t stream);

/// Fills `blocks` from the problem's dense mask.
void classify_mask(const detail::Problem& problem, const detail::MaskView& mask,
                   const MaskBlocks& blocks, cudaStream_t stream);

/// Fills `requests`, and the rows of `args.result` that belong to no request or to a bad one.
void route_requests(const detail::Problem& problem, const detail::AttendArgs& args,
                    const Division& division, const Requests& requests, cudaStream_t stream);

void norm_rope(const detail::NormRopeArgs& args, cudaStream_t stream);
void norm_rope_backward(const detail::NormRopeBackwardArgs& args, int multiprocessors,
                        cudaStream_t stream);

void write_header(const KvFormat& format, void* prepared, cudaStream_t stream);

/// Copies the spans of a buffer from elsewhere into `checked`. They are invalid there if the
/// buffer's header is not `format`, or if they lead outside the keys.
void check_header(const KvFormat& format, const void* prepared, const Keys& keys, KeySpan* checked,
                  cudaStream_t stream);

/// Copies a tensor of any strides into a 16-bit one whose rows are aligned to 16 bytes. With a
/// `shelf`, it copies each request's span of keys there, from where `map` says.
void copy_aligned(const detail::View& from, const detail::View& to, const detail::Shape& shape,
                  cudaStream_t stream, const detail::KeyMap& map = {}, const Shelf& shelf = {},
                  const KeySpan* spans = nullptr);

/// Finds the mean of K, and the range, scale and other terms of each channel of V.
void summarize_kv(const KvFormat& format, const detail::PrepareArgs& args, const PreparedKv& kv,
                  cudaStream_t stream);

/// The same, from summaries that `pool_kv` has written.
void combine_summaries(const KvFormat& format, const PreparedKv& kv, cudaStream_t stream);

/// Writes the 8-bit blocks of K and V, after either of those.
void quantize_kv(const KvFormat& format, const detail::PrepareArgs& from, const Keys& keys,
                 const QuantizedKv& to, const Shelf& shelf, cudaStream_t stream);

/// What pooling writes: each part that is not null. The copies are in slots.
struct QueryPooling {
  detail::View copy{}, means{}, rounded_means{};
  /// [batch], if some queries may be padding.
  const detail::Parts* parts = nullptr;
};

/// Writes the 8-bit blocks of Q, its shifts if the LSE is wanted, and any means of `pooling`.
void quantize_q(const detail::Problem& problem, const detail::AttendArgs& args,
                const PreparedKv& kv, const Scratch& scratch, cudaStream_t stream,
                const QueryPooling& pooling = {});

void merge(std::span<const detail::Result> parts, const detail::Shape& shape,
           const detail::Result& merged, cudaStream_t stream);

// The stages of sparse attention.

/// Fills `keys.order`.
void order_slots(const detail::Ordering& order, const Keys& keys, cudaStream_t stream);

/// Fills the proxies' biases, after `route_keys`. See `Sparsity::masked_proxies`.
void weigh_proxies(const Keys& keys, const Proxies& proxies, std::int64_t batch, bool masked,
                   cudaStream_t stream);

/// What pooling K and V writes: each part that is not null. The copies are in slots.
struct KeyPooling {
  detail::View k_copy{}, v_copy{}, k_means{}, v_means{};
  /// The same means in fp32.
  detail::View partial_k{}, partial_v{};
  /// [head][slot]: what each key weighs in those means, unless all weigh alike.
  const float* shares = nullptr;
  /// One for each block, of a head's `runs`.
  StoredSummary* summaries = nullptr;
  int runs = 0;
  /// Leaves the summaries' sums at zero.
  bool range_only = false;
};

void pool_q(const detail::Problem& problem, const detail::View& q, const SlotOrder& order,
            const QueryPooling& to, cudaStream_t stream);
void pool_kv(const KvFormat& format, const detail::View& k, const detail::View& v, const Keys& keys,
             const KeyPooling& to, cudaStream_t stream);

/// Fills the method's means from `work.partial`, after pooling.
void derive_means(const RoutedWorkspace& work, cudaStream_t stream);

/// The `pool` stage: writes `to.means` and `to.counts`.
void write_means(const detail::Problem& problem, const detail::View& x, const Keys& keys,
                 const detail::SparseArgs& to, cudaStream_t stream);

/// Each router fills the routes of `work`, after pooling. It has a file in route/.
void find_routes(const detail::PatternRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream);
void find_routes(const detail::TopRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream);
void find_routes(const detail::ClusterRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream);
void find_routes(const detail::SolRouter& router, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream);

/// Fills `work.routing.routes` from `work.chosen`. A block without tokens has no route, and is in
/// none.
void spread_routes(const RoutedWorkspace& work, cudaStream_t stream);

/// Fills `routing.itineraries` from the routes.
void write_itineraries(const detail::Problem& problem, const PreparedKv& kv, const Routing& routing,
                       cudaStream_t stream);

/// Writes the routes a byte to a block, as `SparseArgs::routes`.
void write_routes(const detail::Problem& problem, const Routes& routes, std::uint8_t* to,
                  cudaStream_t stream);

/// Writes each head's order, as `SparseArgs::query_order`: the one `found` by content, if any.
void write_order(const detail::Ordering& order, const SlotOrder& found, const detail::Shape& shape,
                 int* to, cudaStream_t stream);

/// Clears the bytes of the blocks in which no query sees a key.
void clear_unseen(const detail::Problem& problem, const Keys& keys, std::uint8_t* visited,
                  cudaStream_t stream);

}  // namespace fovea::cuda

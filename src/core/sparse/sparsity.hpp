// Sparse attention as the backends see it. A method says here what it needs of the shared stages,
// which therefore never ask which method it is.
#pragma once

#include <cstdint>
#include <variant>

#include "core/sparse/routers.hpp"
#include "core/sparse/token_order.hpp"
#include "core/views.hpp"

namespace fovea::detail {

/// With this limit a key block has a 16-bit index.
constexpr std::int64_t kMaxSparseBlocks = std::int64_t{1} << 16;
constexpr std::int64_t kMaxSparseKeys = kMaxSparseBlocks * kBlock;
/// The most tokens that share a mean.
constexpr int kMaxPooledTokens = 1024;
/// A voted walk decides on tiles of kBlock queries by this many keys, counted from key 0.
constexpr int kSkipKeys = 128;

/// Blocks to a word of a route's bits.
constexpr int kWordBits = 32;

/// The default is dense attention.
struct Sparsity {
  /// How the loop comes by its key blocks: it takes all that a query can see; it scores all, and
  /// its rows vote on which to skip; or it follows routes that were found beforehand.
  enum class Walk : std::uint8_t { kRange, kVoted, kRouted };
  /// What stands in, as one key, for a block that is not visited: nothing, the block's mean key
  /// and value, or the caller's summaries.
  enum class Proxies : std::uint8_t { kNone, kMeans, kGiven };

  // What holds for a method whatever the call: see `declare` in methods.hpp.

  /// For messages, and for the end of a kernel's name.
  const char *name = "", *suffix = "";
  Walk walk = Walk::kRange;
  /// The router scores the mean query of each block against the mean keys.
  bool means = false;
  /// The mean of all keys is taken from each block's before that is rounded. It changes no block's
  /// rank, and spares the digits that an offset would take. A channel whose mean is not finite is
  /// left alone, so that the block at fault still ranks first. It needs the native order, unmasked.
  bool centred = false;
  bool takes_gates = false, takes_pattern = false;

  // What depends on the call: see `fit`.

  Router router{};
  /// Of the queries and of the keys alike. One by content is known from `declare` on.
  Ordering order{};
  /// The slots of queries that share a route and a mean; and of keys that share an entry of a
  /// route, a mean and a proxy. They are multiples of `kBlock`, and equal if there is a coarse
  /// term.
  int query_block_size = kBlock, key_block_size = kBlock;
  /// The router also reads each channel's variance over the mean keys.
  bool variances = false;
  Proxies proxies = Proxies::kNone;
  /// A proxy weighs as much as its block's keys that are present, and not as the whole block.
  bool masked_proxies = false;
  /// The output gains a gated coarse term: dense attention among the means.
  bool coarse = false;
  /// Not negative. A vote's threshold is min(1, skip_factor / the entry's key length).
  float skip_factor = 0;

  // What depends on the stage.

  /// Nothing is attended to, so neither V nor the gates nor the summaries are read.
  bool routes_only = false;
  /// Which block of the sequence the first block of Q is.
  int first_query_block = 0;

  /// Blocks of the routes along a sequence.
  [[nodiscard]] constexpr int query_blocks(std::int64_t queries) const {
    return static_cast<int>(ceil_div<std::int64_t>(order.slots(queries), query_block_size));
  }
  [[nodiscard]] constexpr int key_blocks(std::int64_t keys) const {
    return static_cast<int>(ceil_div<std::int64_t>(order.slots(keys), key_block_size));
  }
  /// The router's means are not simply those of `kBlock` slots each, but are derived from those.
  [[nodiscard]] constexpr bool derives_means() const {
    return means && (query_block_size != kBlock || key_block_size != kBlock || centred);
  }
  [[nodiscard]] constexpr int proxy_count(std::int64_t keys) const {
    return proxies == Proxies::kNone ? 0 : key_blocks(keys);
  }
};

/// A BlockPattern. A broadcast axis has stride 0.
struct PatternView {
  PatternFormat format = PatternFormat::kMask;
  const void* data = nullptr;
  /// `column_stride` steps over a mask's blocks, or over words of bits.
  std::int64_t batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;
  /// Query head h uses the pattern's head h / heads_per_pattern.
  int heads_per_pattern = 1;
  const std::int32_t* indices = nullptr;
  std::int64_t index_count = 0, index_stride = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE std::int64_t row_offset(std::int64_t batch, std::int64_t head,
                                                          std::int64_t row) const {
    return batch * batch_stride + head / heads_per_pattern * head_stride + row * row_stride;
  }
};

/// Of a pattern that has passed its checks.
PatternView pattern_view(const BlockPattern& pattern, std::int64_t query_heads);

/// The tensors of a sparse call, beyond those of a dense one. Null `data` is absent.
struct SparseArgs {
  PatternView pattern{};
  View k_summary{}, v_summary{};
  View gate{}, fine_gate{};
  /// What `attend` also writes for a backward pass. The routes as bits, in blocks of kBlock slots
  /// each way: [H,Nq,ceil(Nk/32)] for each batch entry, contiguous, and every word set.
  std::uint32_t* route_bits = nullptr;
  std::int64_t route_batch_stride = 0;
  /// The result before the gates, in Q's type.
  View ungated{};
  /// What `route` and `select` write: contiguous [B,H,Nq,Nk], every byte set to 0 or 1.
  std::uint8_t* routes = nullptr;
  /// What `order` writes: contiguous [B,H,slots] and [B,Hkv,slots].
  std::int32_t *query_order = nullptr, *key_order = nullptr;
  /// What `pool` writes.
  View means{};
  CountsView counts{};
};

}  // namespace fovea::detail

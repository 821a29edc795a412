// Attention over a sequence that is sharded across ranks: which scheme to use, who holds what, and
// what travels. It is all arithmetic on the host; the caller issues the collectives.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "fovea/attention.hpp"

namespace fovea::parallel {

/// The sizes of the axes. From slowest to fastest, ranks run over cfg, tp, context and ulysses. The
/// context axis is the ring, or Attention2D's rows and then columns.
struct Mesh {
  int ulysses = 1, ring = 1, rows = 1, columns = 1, tp = 1, cfg = 1;

  [[nodiscard]] int context() const { return ring * rows * columns; }
  /// Ranks that share one sequence. Each holds one contiguous shard, in rank order.
  [[nodiscard]] int shards() const { return context() * ulysses; }
};

/// Throws ValueError unless the sizes are in range.
int count_ranks(const Mesh& mesh);

/// Throws ValueError unless the mesh has this many ranks.
void validate(const Mesh& mesh, int ranks);

/// A row's members differ in their column, and a column's in their row.
enum class Axis : std::uint8_t { kCfg, kTp, kSequence, kContext, kRow, kColumn, kUlysses };

/// The ranks, ascending, that differ from `rank` along `axis` alone.
std::vector<int> group(const Mesh& mesh, Axis axis, int rank);

using Lengths = std::vector<std::int64_t>;

struct Range {
  std::int64_t start = 0, stop = 0;

  [[nodiscard]] std::int64_t size() const { return stop - start; }
  bool operator==(const Range&) const = default;
};

/// Cuts `total` into whole `unit`s, as evenly as can be and the longest first. Only the last part
/// that is not empty may hold a partial unit.
Lengths split(std::int64_t total, int parts, std::int64_t unit = 1);

struct HeadShares {
  std::vector<Range> q, kv;
};

/// Each member's query heads, and the key heads that they read. While there are enough key heads,
/// they are dealt out whole; otherwise several members get a copy of one.
HeadShares deal_heads(std::int64_t heads, std::int64_t kv_heads, int members);

/// Consecutive members that one strided copy serves: the i-th gets `heads` heads from
/// `first + i * step`.
struct HeadRun {
  std::int64_t members = 0, first = 0, heads = 0, step = 0;

  bool operator==(const HeadRun&) const = default;
};

std::vector<HeadRun> head_runs(std::span<const Range> shares);

/// `kMesh` keeps to the mesh's axes, even where an all-gather would send less.
enum class Request : std::uint8_t { kAuto, kMesh, kAllGather };

/// What the ranks know about a call, beyond the plan that one device would make for all of it.
struct Sharding {
  Mesh mesh{};
  /// Each shard's tokens.
  Lengths q{}, kv{};
  /// Leading keys that every rank holds, and that are in no shard.
  std::int64_t replicated = 0;
  bool return_lse = false;
  Request request = Request::kAuto;
};

/// How the members of the context axis meet each other's keys. `kAllGather` is Attention2D with one
/// column; without the Ulysses exchange, its members are all the ranks of the sequence.
enum class Context : std::uint8_t { kNone, kRing, kAttention2d, kAllGather };

struct Scheme {
  /// Tokens are traded for heads before the context stage, and back after it.
  bool ulysses = false;
  Context context = Context::kNone;
  /// The call does not run as the mesh's axes say.
  bool fallback = false;
  std::string reason{};

  /// Such as "local", "ring" or "ulysses+attn2d".
  [[nodiscard]] std::string name() const;
};

/// Moves tokens among the members of the context axis, so that each holds whole blocks. A slot is a
/// place in a sparse mode's token order.
struct Reshard {
  /// Tokens to and from each member. Both are empty if no token moves.
  Lengths sent{}, received{};
  /// This member's tokens in the order of sending, and the slot among its own of each token that it
  /// receives. Both are empty in the native order.
  Lengths picks{}, places{};
};

/// For VSA and SOL across the context axis, where the caller pools and routes.
struct Blocks {
  /// The token in every slot, or -1. Empty in the native order.
  Lengths tokens{};
  /// The block of each token that this member holds before `Reshard`.
  Lengths of_tokens{};
};

/// One rank's part in a call. Tensors travel as [tokens, batch, heads, head size], so what arrives
/// from several members, end to end, is their tokens in order.
struct Schedule {
  Scheme scheme{};
  /// Q, K and V travel in one all-to-all.
  bool fused = false;
  /// The ring passes prepared keys and values.
  bool prepared = false;
  /// The queries, and for VSA and SOL the keys too, go through `reshard` before the context stage.
  bool resharded = false, routed = false;

  /// The members of the Ulysses exchange: their heads, and the tokens that they start with.
  int member = 0;
  HeadShares heads{};
  Lengths q_tokens{}, kv_tokens{};

  /// The members of the context stage: the queries and keys that they start it with. Keys are
  /// counted from the first replicated one.
  int place = 0;
  std::vector<Range> q_spans{}, kv_spans{};
  /// The members whose queries, and whose keys, this rank attends to. A ring meets them in turn.
  std::vector<int> q_sources{}, kv_sources{};
  /// Those queries, and the replicated keys that this rank counts for them.
  Range rows{}, replicated{};

  Reshard reshard{};
  Blocks blocks{};

  /// Sent by this rank. With `prepared`, it leaves out the ring's buffers, whose size is the
  /// backend's: those of all `kv_sources` but the last.
  std::int64_t bytes = 0;
};

/// Chooses the scheme, the same on every rank, and lays out the part of the rank that holds
/// `shard`. `whole` is the plan of `attention` for the unsharded tensors. Throws ValueError if the
/// lengths do not match it, and NotImplementedError if the scheme cannot compute it.
Schedule schedule(const Plan& whole, const Sharding& sharding, int shard);

}  // namespace fovea::parallel

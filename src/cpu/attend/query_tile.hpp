// The two ends of a tile's life: its queries come in, and its results go out.
#pragma once

#include "cpu/columns.hpp"
#include "cpu/prepare/slots.hpp"
#include "cpu/prepare/storage.hpp"

namespace fovea::cpu {

/// The queries in up to `kTileQueries` consecutive slots of one head, and the prepared head that
/// they attend to.
struct TileJob {
  const detail::Problem& problem;
  const detail::AttendArgs& args;
  const KvStorage& storage;
  Slots slots;
  /// Its `token` is a slot.
  Place first;
  int count;
  std::int64_t kv_head;
  /// The batch entry's queries: the first one's token in Q, and how many there are.
  std::int64_t origin, queries;

  [[nodiscard]] Place query(int index) const {
    return {first.batch, origin + slots.token(first.token + index), first.head};
  }
  /// The block of queries whose route the tile follows.
  [[nodiscard]] int route_row() const {
    return static_cast<int>(first.token / problem.sparse.query_block_size);
  }
  /// All of that block, which may be wider than a tile.
  [[nodiscard]] TileJob whole_block() const {
    const std::int64_t size = problem.sparse.query_block_size;
    TileJob whole = *this;
    whole.first.token = route_row() * size;
    const std::int64_t left = problem.sparse.order.slots(queries) - whole.first.token;
    whole.count = slots.filled(whole.first.token, static_cast<int>(std::min(left, size)));
    return whole;
  }
  [[nodiscard]] int head_dim() const { return static_cast<int>(problem.q.head_dim); }
  /// Lanes to keep defined: kernels work on whole vectors.
  [[nodiscard]] int lanes() const { return detail::round_up(count, kPanel); }
  [[nodiscard]] const HeadStats& stats() const {
    return object_at<HeadStats>(args.prepared, storage.stats_at(first.batch, kv_head));
  }
  /// Prefetches for a pass over the tile's rows of `view` that has come to `index`.
  void prefetch_after(const detail::View& view, int index) const {
    for (int i = index == 0 ? 1 : index + kRowsAhead; i <= index + kRowsAhead && i < count; ++i) {
      prefetch_row(view, query(i), head_dim());
    }
  }
  [[nodiscard]] Share share() const { return storage.share(args.prepared, first.batch); }
  /// Of every block of the batch entry.
  [[nodiscard]] const Biases* biases() const {
    return &object_at<Biases>(args.prepared, storage.biases_at(share(), 0));
  }
  [[nodiscard]] std::int64_t length() const {
    return object_at<Sequence>(args.prepared, KvStorage::sequence_at(first.batch)).length;
  }
  [[nodiscard]] bool has_valid_length() const {
    return length() >= 0 && length() <= problem.kv.tokens;
  }
  /// The key that the tile's first query is aligned with.
  [[nodiscard]] std::int64_t position() const { return first.token + length() - queries; }
  /// Query i of the tile sees the keys from `horizon() + i` to `diagonal() + i`.
  [[nodiscard]] std::int64_t horizon() const {
    const std::int64_t left = problem.window.left;
    return left == Window::kUnlimited ? -detail::kMaxTokens : position() - left;
  }
  [[nodiscard]] std::int64_t diagonal() const {
    const std::int64_t right = problem.causal ? 0 : problem.window.right;
    return right == Window::kUnlimited ? detail::kMaxTokens : position() + right;
  }
};

/// The blend of a tile's result with its coarse term. Null `data` leaves a gate out.
struct Gates {
  detail::View gate, fine_gate;
  /// Where the result goes before the blend, if it is wanted.
  detail::View ungated;
  const float* coarse = nullptr;
};

/// Per query, what smoothing the keys took out of the LSE.
using LseOffsets = std::array<float, kTileQueries>;

/// Puts a panel's worth of queries into the tile from `lane` on, in the form that `kernel`
/// multiplies.
void store_queries(const Kernel& kernel, const Columns& queries, int lane, Tile& tile);
/// Loads the queries in the form that `kernel` multiplies, and clears the running softmax.
LseOffsets open_tile(const TileJob& job, const Kernel& kernel, Tile& tile);
/// Gives one of the tile's queries the same number in every channel of its results.
void fill_query(const TileJob& job, const Gates& gates, int index, float out, float lse);
/// Normalises, and writes the output and the LSE.
void close_tile(const TileJob& job, const LseOffsets& offsets, const Tile& tile,
                const Gates& gates);

}  // namespace fovea::cpu

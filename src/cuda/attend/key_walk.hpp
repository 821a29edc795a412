// Which key blocks a tile of queries visits. Only loading warps run a walk: they leave each Step
// beside the keys in shared memory, so the softmax and the products are the same under every walk.
#pragma once

#include <concepts>

#include "core/fp8_values.hpp"
#include "cuda/portable.hpp"
#include "cuda/routed.hpp"

namespace fovea::cuda {

/// The queries that a thread block works on together, with its slice of V's channels and its split
/// of the keys.
struct Tile {
  int batch, head, kv_head;
  int first_row, rows;
  std::int16_t slice, split;
  /// The batch entry's first token in a packed Q, which `first_row` counts from, and its queries.
  int origin, queries;
};

/// Where a tile has several `heads`, its warps take them in turn. So a warp's rows lie this many
/// further into the thread block than into the tile's queries.
FOVEA_INLINE int row_shift(int heads, int warp) { return (warp - warp / heads) * kWarpRows; }

/// Such a tile as one warp sees it: a tile of the warp's head alone, which starts so much earlier.
FOVEA_INLINE Tile as_seen_by(Tile tile, int heads, int warp) {
  tile.head += warp % heads;
  tile.first_row -= row_shift(heads, warp);
  tile.rows += row_shift(heads, warp);
  return tile;
}

// A step's flags are those of its blocks, and these.
/// Some row's keys end in this step.
constexpr unsigned kCut = 4;
/// A step with none of these is plain: every row of the tile sees every key, unchanged.
constexpr unsigned kMaskFlags = kDrops | kBiased | kCut;
/// A stretch is a run of steps whose values are summed in one accumulator.
constexpr unsigned kOpensStretch = 8;
constexpr unsigned kClosesStretch = 16;
/// The stretch may end here, if it loses too much.
constexpr unsigned kChecksStretch = 32;
constexpr unsigned kLastStep = 64;
/// The step's blocks are those of the proxies.
constexpr unsigned kProxies = 128;
/// The dense mask hides or changes some score of the step. No walk has both that and proxies.
constexpr unsigned kMarked = kProxies;
/// Some row's keys start after this step's first. It comes with kCut.
constexpr unsigned kLateStart = 256;
/// In place of all flags: the step belongs to other routes.
constexpr unsigned kForeign = 255;

/// Where a step lies in its walk and its stretch, which is a power of two long.
FOVEA_INLINE unsigned position_flags(int index, int steps, int stretch) {
  return ((index & (stretch - 1)) == 0 ? kOpensStretch : 0) |
         (((index + 1) & (stretch - 1)) == 0 ? kClosesStretch : 0) |
         ((index + 1) % detail::kCheckedSteps == 0 ? kChecksStretch : 0) |
         (index + 1 == steps ? kLastStep | kClosesStretch : 0);
}

template <int Blocks>
struct Step {
  std::uint16_t flags;
  /// With kLateStart, row r of the tile does not see the step's first `hidden + r` keys.
  std::int16_t hidden;
  /// A block may lie past the last one; `end` then hides it.
  int blocks[Blocks];
  /// Row r of the tile sees the keys below min(end, diagonal + r).
  int end, diagonal;
};

/// `Routed` lets the compiler drop the test from the kernels that meet no proxies.
template <bool Routed, int Blocks>
FOVEA_INLINE bool of_proxies(const Step<Blocks>& step) {
  return Routed && (step.flags & kProxies) != 0;
}

/// What the loader leaves beside a step's keys, which `Sharers` routes may have in common.
template <int Blocks, int Sharers = 0>
struct alignas(16) Notes {
  /// Each key's bias, if the step has kDrops or kBiased.
  float bias[Blocks * kBlock];
  Step<Blocks> step;
  /// A byte for each route: the mask flags and the step's position in that route, or kForeign.
  [[no_unique_address]] std::array<std::uint32_t, Sharers == 0 ? 0 : 1> own_flags;
  /// Of each block, with kProxies.
  [[no_unique_address]] std::array<HiddenProxies, Sharers == 0 ? 0 : Blocks> hidden;
};

struct WalkParams {
  Keys keys;
  int heads;
  Division division;
  /// Keys seen before and after a query's own position; negative for no limit.
  int left, right;
  MaskBlocks mask;
  /// Only a walk along routes has these.
  Routes routes;
  Keys proxies;
  const float* proxy_biases;
  int proxy_heads, proxy_span;
  Itineraries itineraries;

  /// The biases of the tile's keys, or of their proxies, from a block on.
  [[nodiscard]] FOVEA_INLINE const float* biases(const Tile& tile, bool of_proxies,
                                                 int block) const {
    if (!of_proxies) return keys.block_bias(tile.batch, min(block, keys.blocks - 1));
    const std::int64_t row =
        proxy_heads == 0 ? tile.batch : tile.batch * proxy_heads + tile.kv_head;
    return proxy_biases + (row * proxies.blocks + min(block, proxies.blocks - 1)) * kBlock;
  }

  /// The route of the tile's first query block.
  [[nodiscard]] FOVEA_INLINE int route_row(const Tile& tile) const {
    return (tile.batch * heads + tile.head) * routes.query_blocks + tile.first_row / kBlock;
  }
  /// The key blocks that the tile's `part`th query block visits, or `Routes::kMalformed`.
  [[nodiscard]] FOVEA_INLINE int routed_blocks(const Tile& tile, int part) const {
    const int count = routes.counts[route_row(tile) + part];
    return keys.span(tile.batch).length == KeySpan::kInvalid ? Routes::kMalformed : count;
  }

  /// The key at which the tile's first row stands.
  [[nodiscard]] static FOVEA_INLINE int position(const KeySpan& span, const Tile& tile) {
    return tile.first_row - tile.queries + span.length;
  }
  [[nodiscard]] FOVEA_INLINE int diagonal(const KeySpan& span, const Tile& tile) const {
    return right < 0 ? span.end : min(position(span, tile) + 1 + right, span.end);
  }
  [[nodiscard]] FOVEA_INLINE int start(const KeySpan& span, const Tile& tile) const {
    return left < 0 ? -division.tile_rows : max(position(span, tile) - left, -division.tile_rows);
  }
};

inline WalkParams walk_params(const detail::Problem& problem, const Division& division,
                              const Keys& keys, const Routing& routing,
                              const MaskBlocks& mask = {}) {
  return {.keys = keys,
          .heads = static_cast<int>(problem.q.heads),
          .division = division,
          .left = static_cast<int>(problem.window.left),
          .right = problem.causal ? 0 : static_cast<int>(problem.window.right),
          .mask = mask,
          .routes = routing.routes,
          .proxies = routing.proxies.keys,
          .proxy_biases = routing.proxies.biases,
          .proxy_heads = routing.proxies.heads,
          .proxy_span = routing.proxies.span,
          .itineraries = routing.itineraries};
}

/// Each warp that loads makes its own walk of a tile, and asks for its steps in order, each once.
/// No key may lie in two steps, and a step that any row sees only in part must have `kMaskFlags`.
template <class W>
concept KeyWalk =
    std::constructible_from<W, const WalkParams&, const Tile&> && requires(W walk, int index) {
      { walk.steps() } -> std::same_as<int>;
      { walk.step(index) } -> std::same_as<Step<W::kBlocks>>;
      { walk.valid() } -> std::same_as<bool>;  // False makes the tile's rows NaN.
    };

/// The mask flags of a block, in a tile whose every row sees the keys below `seen_by_all`.
FOVEA_INLINE unsigned block_flags(const Keys& keys, int batch, int block, int seen_by_all) {
  const unsigned cut = (block + 1) * kBlock > seen_by_all ? kCut : 0;
  if (keys.flags == nullptr || block >= keys.blocks) return cut;
  return cut | keys.flags[std::int64_t{batch} * keys.blocks + block];
}

/// A run of consecutive blocks: the tile's split of the batch entry's keys that its rows can see.
template <int Blocks>
class RangeWalk {
 public:
  static constexpr int kBlocks = Blocks;

  FOVEA_INLINE RangeWalk(const WalkParams& p, const Tile& tile) : p_(p), batch_(tile.batch) {
    constexpr int kKeys = Blocks * kBlock;
    const KeySpan span = p.keys.span(tile.batch);
    valid_ = span.length != KeySpan::kInvalid;
    end_ = span.end;
    diagonal_ = p.diagonal(span, tile);
    start_ = p.start(span, tile);
    const int first = max(span.begin, start_);
    const int last = min(end_, diagonal_ + tile.rows - 1);
    const unsigned all = last > first ? ceil_div(last, kKeys) - first / kKeys : 0;
    const auto before = [&](int split) {
      return static_cast<int>(all * split / p.division.splits);
    };
    first_block_ = (first / kKeys + before(tile.split)) * Blocks;
    steps_ = before(tile.split + 1) - before(tile.split);
  }

  [[nodiscard]] FOVEA_INLINE bool valid() const { return valid_; }
  [[nodiscard]] FOVEA_INLINE int steps() const { return steps_; }
  [[nodiscard]] FOVEA_INLINE int first_block() const { return first_block_; }

  [[nodiscard]] FOVEA_INLINE Step<Blocks> step(int index) const {
    Step<Blocks> step{.flags = 0, .end = end_, .diagonal = diagonal_};
#pragma unroll
    for (int i = 0; i < Blocks; ++i) {
      step.blocks[i] = first_block_ + index * Blocks + i;
      step.flags |= block_flags(p_.keys, batch_, step.blocks[i], diagonal_);
    }
    const int hidden = start_ - step.blocks[0] * kBlock;
    if (hidden + p_.division.tile_rows > 0) {
      step.flags |= kCut | kLateStart;
      step.hidden = static_cast<std::int16_t>(hidden);
    }
    return step;
  }

 private:
  const WalkParams& p_;
  int batch_;
  int first_block_, steps_, end_, diagonal_, start_;
  bool valid_;
};

}  // namespace fovea::cuda

// Video Sparse Attention: tiles of the grid, a fixed number of them kept, and a gated coarse term.
#include <span>

#include "core/sparse/methods.hpp"

namespace fovea::detail {
namespace {

void check_gate(Name name, const std::optional<Tensor>& gate, const Tensor& q, const Place& place) {
  if (!gate) return;
  check_tensor(name, *gate, place);
  if (gate->dtype != q.dtype) {
    fail<TypeError>(name, " has dtype ", gate->dtype, "; it needs that of q, ", q.dtype);
  }
  check_same_shape(name, *gate, q, place);
}

/// Its tokens, or -1 if that count or a side is not 0 to `most`.
std::int64_t bounded_volume(Grid grid, std::int64_t most) {
  std::int64_t volume = 1;
  for (const std::int64_t side : {grid.frames, grid.rows, grid.columns}) {
    if (side < 0 || side > most) return -1;
    volume = std::min(volume * side, most + 1);
  }
  return volume <= most ? volume : -1;
}

/// A count of tokens is one row.
Grid grid_of(const Vsa::Segment& segment) {
  const auto* count = std::get_if<std::int64_t>(&segment);
  return count != nullptr ? Grid{1, 1, *count} : std::get<Grid>(segment);
}

/// The flat segments come first, wherever they lie among the reference videos.
Tiles prefix_tiles(const Vsa& vsa) {
  Tiles tiles{.tile = box_of(vsa.tile)};
  for (const bool flat : {true, false}) {
    int first = 0;
    for (const Vsa::Segment& segment : vsa.prefix) {
      const Grid grid = grid_of(segment);
      const auto tokens = static_cast<int>(bounded_volume(grid, kMaxSparseKeys));
      if (tokens > 0 && std::holds_alternative<std::int64_t>(segment) == flat) {
        tiles.add({.first_token = first, .box = box_of(grid), .flat = flat});
      }
      first += tokens;
    }
  }
  return tiles;
}

/// No epsilon: checkpoints were trained with 217 of 1440 tiles at sparsity 0.85, not 216.
void add_video(TopRouter& router, int tiles, double sparsity) {
  router.add(tiles, static_cast<int>(std::ceil((1 - sparsity) * tiles)));
}

TopRouter prefix_router(const Vsa& vsa, const Tiles& prefix) {
  TopRouter router;
  for (const TiledSegment& segment : std::span(prefix.segments).first(prefix.count)) {
    const int tiles = segment.tiles(prefix.tile);
    if (segment.flat) {
      router.dense += tiles;
    } else {
      add_video(router, tiles, vsa.reference_sparsity.value_or(vsa.sparsity));
    }
  }
  return router;
}

/// Completes the prefix's tiles with the grid's.
Ordering order_of(Tiles tiles, const Planner& planner) {
  Shape padded = planner.problem.q;
  int first = 0;
  for (const TiledSegment& segment : tiles.segments) first += segment.box.volume();
  if (first > padded.tokens) {
    fail("prefix holds ", first, " tokens but ", planner.call.stage == Stage::kPool ? "x" : "q",
         " has ", padded.tokens, "; it must be their start");
  }
  const Box grid = planner.grid("Vsa", first, " after the prefix");
  if (grid.volume() > 0) tiles.add({.first_token = first, .box = grid});
  if (tiles.count == 0) return {};
  padded.tokens = tiles.slots();
  if (const Box tile = tiles.tile; padded.tokens > kMaxSparseKeys) {
    fail("grid is ", planner.options.grid.value_or(Grid{}), ", which has ",
         padded.tokens / tile.volume(), " tiles of ", tile.frames, "x", tile.rows, "x",
         tile.columns, first > 0 ? " with the prefix" : "", "; the limit is ",
         kMaxSparseKeys / tile.volume());
  }
  check_limits({"q, padded to whole tiles,"}, padded);
  return {.kind = Ordering::Kind::kTiles, .tiles = tiles};
}

}  // namespace

Sparsity declare(const Vsa& vsa) {
  check_sparsity("sparsity", vsa.sparsity, "tiles");
  check_sparsity("reference_sparsity", vsa.reference_sparsity.value_or(0), "tiles");
  if (const std::int64_t size = bounded_volume(vsa.tile, kMaxPooledTokens);
      size <= 0 || size % kBlock != 0) {
    fail("tile is ", vsa.tile, "; it must hold a multiple of ", kBlock, " tokens, from ", kBlock,
         " to ", kMaxPooledTokens);
  }
  for (const Vsa::Segment& segment : vsa.prefix) {
    if (bounded_volume(grid_of(segment), kMaxSparseKeys) >= 0) continue;
    fail("prefix has ", std::visit([](auto given) { return concat(given); }, segment).c_str(),
         "; a segment must hold 0 to ", kMaxSparseKeys, " tokens");
  }
  return {.name = "Vsa",
          .suffix = "_vsa",
          .walk = Sparsity::Walk::kRouted,
          .means = true,
          .takes_gates = true};
}

void fit(const Vsa& vsa, const Planner& planner, Sparsity& needs) {
  const Problem& problem = planner.problem;
  const Inputs& inputs = planner.call.inputs;
  planner.check_no_modifiers();
  planner.check_self_attention("its queries and keys lie on one grid");
  planner.check_poolable();
  planner.check_no_padding();
  const Tiles prefix = prefix_tiles(vsa);
  // `select` has a block for each tile's mean, and in their order already.
  if (planner.call.stage != Stage::kSelect) {
    needs.order = order_of(prefix, planner);
    needs.query_block_size = needs.key_block_size = prefix.tile.volume();
  }
  TopRouter router = prefix_router(vsa, prefix);
  const int tiles = needs.key_blocks(problem.kv.tokens);
  const int before = router.begin(router.region_count);
  if (before > tiles) {
    fail("prefix has ", before, " tiles but k has ", tiles, " means; it must be their start");
  }
  add_video(router, tiles - before, vsa.sparsity);
  needs.router = router;
  check_gate({"gate"}, inputs.gate, inputs.q, place_of(inputs));
  check_gate({"fine_gate"}, inputs.fine_gate, inputs.q, place_of(inputs));
  needs.coarse = inputs.gate.has_value();
}

}  // namespace fovea::detail

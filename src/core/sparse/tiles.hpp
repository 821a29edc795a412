// How VSA cuts a sequence into tiles, each of which takes the same number of slots.
#pragma once

#include <array>
#include <cstdint>

#include "core/numerics.hpp"
#include "fovea/sparse.hpp"

namespace fovea::detail {

/// In place of a token, in a slot that holds none.
constexpr int kNoToken = -1;

/// How much of a run of `length` from `start` lies below `size`.
FOVEA_HOST_DEVICE constexpr int clipped(int start, int length, int size) {
  return size - start < length ? size - start : length;
}

struct Box {
  int frames = 0, rows = 0, columns = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int volume() const { return frames * rows * columns; }
};

/// Of a grid that has passed its checks.
constexpr Box box_of(Grid grid) {
  return {static_cast<int>(grid.frames), static_cast<int>(grid.rows),
          static_cast<int>(grid.columns)};
}

/// Consecutive tokens that share no tile with any others.
struct TiledSegment {
  int first_token = 0;
  Box box{};
  /// It is one row, and is cut into runs as long as a tile holds.
  bool flat = false;

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int tiles(Box tile) const {
    return tile_grid(cut(tile)).volume();
  }

  /// The token in one of its own slots. A partial tile's tokens are packed at its front.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int token(Box tile, int slot) const {
    const Box shape = cut(tile);
    const Box tiles = tile_grid(shape);
    const int number = slot / shape.volume();
    const int t = number / tiles.columns / tiles.rows * shape.frames;
    const int y = number / tiles.columns % tiles.rows * shape.rows;
    const int x = number % tiles.columns * shape.columns;
    const int height = clipped(y, shape.rows, box.rows);
    const int width = clipped(x, shape.columns, box.columns);
    const int i = slot % shape.volume();
    if (i >= clipped(t, shape.frames, box.frames) * height * width) return kNoToken;
    const int row = (t + i / width / height) * box.rows + y + i / width % height;
    return first_token + row * box.columns + x + i % width;
  }

 private:
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr Box cut(Box tile) const {
    return flat ? Box{1, 1, tile.volume()} : tile;
  }
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr Box tile_grid(Box shape) const {
    return {ceil_div(box.frames, shape.frames), ceil_div(box.rows, shape.rows),
            ceil_div(box.columns, shape.columns)};
  }
};

struct Tiles {
  Box tile{};
  /// The first `count` are in the order of their slots, and none of them is empty.
  std::array<TiledSegment, Vsa::kMaxSegments + 1> segments{};
  int count = 0;

  constexpr void add(const TiledSegment& segment) { segments[count++] = segment; }

  [[nodiscard]] constexpr std::int64_t slots() const {
    std::int64_t tiles = 0;
    for (int i = 0; i < count; ++i) tiles += segments[i].tiles(tile);
    return tiles * tile.volume();
  }

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int token(int slot) const {
    for (int i = 0; i < count; ++i) {
      const int own = segments[i].tiles(tile) * tile.volume();
      if (slot < own) return segments[i].token(tile, slot);
      slot -= own;
    }
    return kNoToken;
  }
};

}  // namespace fovea::detail

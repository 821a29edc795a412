// The order in which sparse attention cuts tokens into blocks. A slot is a place in that order.
#pragma once

#include <cstdint>

#include "core/sparse/clusters.hpp"
#include "core/sparse/tiles.hpp"

namespace fovea::detail {

struct Ordering {
  /// With `kMeans`, each token is the mean of a block, and is alone in its own. With
  /// `kClusters`, the data give each head one order for its queries and one for its keys.
  enum class Kind : std::uint8_t { kNative, kTiles, kMorton, kHilbert, kMeans, kClusters };
  struct Placement {
    int slot, token;
  };

  static constexpr int kPadding = kNoToken;
  /// Three coordinates must fit one 64-bit key.
  static constexpr int kMaxSide = 1 << 21;

  Kind kind = Kind::kNative;
  /// Of a curve.
  int frames = 1, rows = 1, columns = 1;
  /// On a curve, these tokens are no part of the grid, and keep their places.
  int fixed_begin = 0, fixed_end = 0;
  /// Of clusters.
  SinkRanges sinks{};
  Tiles tiles{};

  [[nodiscard]] constexpr bool is_native() const { return kind == Kind::kNative; }
  [[nodiscard]] constexpr bool by_content() const { return kind == Kind::kClusters; }
  /// Whether a block may end in slots that hold no token. In a wide tile, it may hold none at all.
  [[nodiscard]] constexpr bool pads() const { return kind == Kind::kTiles || kind == Kind::kMeans; }

  /// Slots for a sequence: as many as its tokens, unless the order pads.
  [[nodiscard]] constexpr std::int64_t slots(std::int64_t tokens) const {
    if (kind != Kind::kTiles) return pads() ? tokens * kBlock : tokens;
    return tiles.slots();
  }

  /// A slot and its token, or `kPadding`. As `index` runs over the slots, each is named once.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr Placement placement(int index) const {
    switch (kind) {
      case Kind::kTiles:
        return {index, tiles.token(index)};
      case Kind::kMeans:
        return {index, index % kBlock == 0 ? index / kBlock : kPadding};
      case Kind::kMorton:
      case Kind::kHilbert:
        if (index >= fixed_begin && index < fixed_end) break;
        return {position(curve_rank(index < fixed_begin ? index : index - fixed_end + fixed_begin)),
                index};
      case Kind::kNative:
      case Kind::kClusters:
        break;
    }
    return {index, index};
  }

  /// On a curve, the grid's point with raster index r is token `position(r)`, and lies in slot
  /// `position(curve_rank(r))`.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int position(int index) const {
    return index < fixed_begin ? index : index + fixed_end - fixed_begin;
  }

  /// How many points of the grid come before this one on the curve. Both curves finish a cube of
  /// side 2^n before they leave it, so it is the volume of the earlier cubes at each scale.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int curve_rank(int raster) const {
    const int t = raster / columns / rows;
    const int y = raster / columns % rows;
    const int x = raster % columns;
    const std::uint64_t own = curve_key(t, y, x);
    int rank = 0;
    for (int level = 0; level < levels(); ++level) {
      const int side = 1 << level;
      for (int other = 1; other < 8; ++other) {
        const int t0 = (t ^ ((other >> 2) * side)) & -side;
        const int y0 = (y ^ (((other >> 1) & 1) * side)) & -side;
        const int x0 = (x ^ ((other & 1) * side)) & -side;
        if (t0 < frames && y0 < rows && x0 < columns && curve_key(t0, y0, x0) < own) {
          rank += clipped(t0, side, frames) * clipped(y0, side, rows) * clipped(x0, side, columns);
        }
      }
    }
    return rank;
  }

  /// Ascends along the curve. Hilbert's is computed by Skilling's method.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr std::uint64_t curve_key(int t, int y, int x) const {
    const int bits = levels();
    if (kind == Kind::kHilbert) {
      for (int bit = 1 << (bits - 1); bit > 1; bit /= 2) {
        if ((t & bit) != 0) t ^= bit - 1;
        turn(t, y, bit);
        turn(t, x, bit);
      }
      y ^= t;
      x ^= y;
      int flip = 0;
      for (int bit = 1 << (bits - 1); bit > 1; bit /= 2) flip ^= (x & bit) != 0 ? bit - 1 : 0;
      t ^= flip;
      y ^= flip;
      x ^= flip;
    }
    std::uint64_t key = 0;
    for (int bit = bits - 1; bit >= 0; --bit) {
      key = key * 8 + ((((t >> bit) & 1) << 2) | (((y >> bit) & 1) << 1) | ((x >> bit) & 1));
    }
    return key;
  }

 private:
  /// Below `bit`: inverts `first` if `other` has that bit, and otherwise exchanges the two.
  static FOVEA_HOST_DEVICE constexpr void turn(int& first, int& other, int bit) {
    const int change = (other & bit) != 0 ? bit - 1 : (first ^ other) & (bit - 1);
    if ((other & bit) == 0) other ^= change;
    first ^= change;
  }

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int levels() const {
    int bits = 1;
    while ((((frames - 1) | (rows - 1) | (columns - 1)) >> bits) != 0) ++bits;
    return bits;
  }
};

}  // namespace fovea::detail

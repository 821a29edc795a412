// The operands of the backward loop. Its two sides are alike: Q lies with the output's gradient as
// K lies with V, so the loop can keep either side in place while the other streams past.
#pragma once

#include <array>

#include "cuda/portable.hpp"
#include "cuda/prepared.hpp"

namespace fovea::cuda::backward {

enum Side : std::uint8_t { kQueries, kKeys };

FOVEA_HOST_DEVICE constexpr Side opposite(Side side) { return side == kKeys ? kQueries : kKeys; }

/// Each batch entry starts at a multiple of this many blocks, which no tile exceeds.
constexpr int kTileBlocks = 2;
constexpr int kTileTokens = kTileBlocks * kBlock;

/// Tokens lie in strips of 8, so that any run of strips is one copy and one matrix.
constexpr int kStrip = 8;
constexpr int kBlockStrips = kBlock / kStrip;
/// 64 channels of a strip's tokens, with the 128-byte swizzle.
constexpr int kPanelBytes = kStrip * 128;

/// A strip is the panels of Q and then of dO, or of K and then of V.
FOVEA_HOST_DEVICE constexpr int strip_bytes(int head_dim) {
  return 2 * head_dim / 64 * kPanelBytes;
}

/// Where the 16-byte `unit` of a token's first or second `operand` lies, from its block's start.
FOVEA_HOST_DEVICE constexpr int unit_offset(int head_dim, int token, int operand, int unit) {
  const int row = token % kStrip;
  return token / kStrip * strip_bytes(head_dim) +
         (operand * head_dim / 64 + unit / 8) * kPanelBytes + row * 128 + (unit % 8 ^ row) * 16;
}

/// The numbers of a strip's tokens. A weight is 2 ^ (scale * score + both tokens' offsets), and the
/// gradient of its score is weight * (dO . v - delta).
struct alignas(16) Terms {
  /// Minus a query's LSE, or a key's bias. A token that takes no part has -inf and zeros for
  /// operands. NaN makes its gradients NaN.
  float offsets[kStrip];
  /// Only queries have one.
  float deltas[kStrip];
};

/// One side's blocks, head by head, and after them a block of tokens that take no part.
struct Sheet {
  int heads = 0;
  /// Of one head, over all batch entries.
  int blocks = 0;
  std::uint8_t* strips = nullptr;
  Terms* terms = nullptr;

  [[nodiscard]] FOVEA_HOST_DEVICE int index(int head, int block) const {
    return head * blocks + block;
  }
  [[nodiscard]] FOVEA_HOST_DEVICE int void_index() const { return heads * blocks; }
  [[nodiscard]] FOVEA_HOST_DEVICE std::uint8_t* strips_of(int index, int head_dim) const {
    return strips + std::int64_t{index} * kBlockStrips * strip_bytes(head_dim);
  }
  [[nodiscard]] FOVEA_HOST_DEVICE Terms* terms_of(int index) const {
    return terms + std::int64_t{index} * kBlockStrips;
  }
};

/// One side of a batch entry. All but `origin` count slots.
struct Run {
  /// Its first token in a packed tensor, and its first block in each head of the sheet.
  int origin, first_block;
  /// How many have a gradient.
  int tokens;
  /// Those that take part lie in [begin, end).
  int begin, end;
  /// Positions align the two sides at their lengths.
  int length;
};

struct Entry {
  std::array<Run, 2> runs;
  /// If not, no token takes part, and the gradients are NaN.
  bool valid;
};

struct Entries {
  Entry* at = nullptr;
  int batch = 0;

  /// The last entry that starts at or before a block of a sheet's head.
  [[nodiscard]] FOVEA_INLINE int owner(Side side, int block) const {
    int low = 0;
    for (int high = batch - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (at[middle].runs[side].first_block <= block) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

/// fp16 has too few exponents for small weights and for the gradients of scores. So both are
/// multiplied by powers of two, which bring the largest that they could be near its limit.
struct Magnitudes {
  static constexpr int kWeightExponent = 10, kGradientExponent = 15;

  /// The largest |dO|^2, |delta| and |most_weight * v|^2 that meet in one key head.
  float d_out_square, delta, value_square;
  /// The largest |q|^2, and minus the least LSE if that is negative, of the rows that have a dO.
  float query_square, lse_depth;

  /// A bound on a key's weights, so that padding's values do not count. All is in log2 units.
  [[nodiscard]] FOVEA_INLINE float most_weight(float key_square, float bias, float scale) const {
    // A smaller weight is subnormal, and may be rounded far up.
    constexpr float kLeast = -14 - kWeightExponent;
    const float score = fabsf(scale) * sqrtf(query_square * key_square);
    return exp2f(fmaxf(fminf(score + (bias + lse_depth), 0), kLeast));
  }

  /// What multiplies a score's gradient, besides the weight's own factor.
  [[nodiscard]] FOVEA_INLINE float gradient_factor() const {
    int exponent = 0;
    frexpf(sqrtf(d_out_square * value_square) + delta, &exponent);
    return ldexpf(1, kGradientExponent - kWeightExponent - max(exponent, -100));
  }
};

}  // namespace fovea::cuda::backward

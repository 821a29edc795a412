// Balanced 2-means on byte features, for all the segments that a thread block holds at once.
//
// A thread has 8 tokens, so 8 threads have a block, and a segment is some blocks.
// Sums over tokens are integers: they may be added in any order, and still give equal bits.
#pragma once

#include "cuda/device.cuh"
#include "cuda/order/clusters.hpp"

namespace fovea::cuda {

constexpr int kOwnTokens = 8;
constexpr int kBlockThreads = kBlock / kOwnTokens;
constexpr int kTreeThreads = detail::Segment::kChunk / kOwnTokens;

/// Tokens are ranked along a cut's direction in this many bits.
constexpr int kRankBits = 10;
constexpr unsigned kRanks = 1U << kRankBits;

/// A plane that has about the wanted share of a segment's tokens on its near side.
struct Plane {
  int4 direction{};
  int threshold = 0;
  /// Ranks to a unit of `height`.
  float slope = 0;

  [[nodiscard]] FOVEA_INLINE int height(const int4& x) const {
    return __dp4a(
        x.x, direction.x,
        __dp4a(x.y, direction.y, __dp4a(x.z, direction.z, __dp4a(x.w, direction.w, -threshold))));
  }
  /// The last rank is left for what is no token.
  [[nodiscard]] FOVEA_INLINE unsigned rank(const int4& x) const {
    const float rank = fmaf(static_cast<float>(height(x)), slope, kRanks / 2.0F);
    return min(__float2uint_rd(rank), kRanks - 2);
  }
};

/// A thread's tokens lie in one column, so that a warp reads them without bank conflicts.
using HeldTokens = int4[kOwnTokens][kTreeThreads];

class TwoMeans {
 public:
  /// For each segment, by its first block: the sums of a round's features, and their count. Three
  /// rounds take turns, so that one barrier serves each.
  struct Storage {
    int sums[3][kTreeThreads / kBlockThreads][detail::clusters::kFeatures + 1];
  };

  /// The thread's first `own` tokens count. `segment` is the first block of theirs.
  FOVEA_INLINE TwoMeans(Storage& storage, const HeldTokens& tokens, int own, int segment)
      : storage_(storage), tokens_(tokens), segment_(segment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      counted_[half] = __funnelshift_lc(~0U, 0, 8 * max(own - 4 * half, 0));
      const std::array<int4, 4> four = four_of(half);
      transpose(columns_[half], four[0].x, four[1].x, four[2].x, four[3].x);
      transpose(columns_[half] + 4, four[0].y, four[1].y, four[2].y, four[3].y);
      transpose(columns_[half] + 8, four[0].z, four[1].z, four[2].z, four[3].z);
      transpose(columns_[half] + 12, four[0].w, four[1].w, four[2].w, four[3].w);
    }
  }

  /// The whole thread block calls it. It starts from sides drawn by lot. Each round turns the plane
  /// to face the two sides' means, and shifts it towards the `share` that the near side should
  /// have.
  FOVEA_INLINE Plane find(float share, int rounds) {
    __syncthreads();
    clear(0);
    clear(1);
    __syncthreads();
    const Sum all = add_up(0, ~0U, ~0U);
    const float2 mean{__fdividef(all.of.x, all.count), __fdividef(all.of.y, all.count)};
    unsigned near[2] = {};
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      near[i / 4] |= detail::clusters::coin(threadIdx.x * kOwnTokens + i) ? 0xffU << i % 4 * 8 : 0;
    }
    Plane plane;
    float2 gap{};
    float shift = 0;
#pragma unroll 1
    for (int round = 0;; ++round) {
      const Sum side = add_up((round + 1) % 3, near[0], near[1]);
      if (side.count > 0 && side.count < all.count) {
        const float stretch = __fdividef(all.count, side.count * (all.count - side.count));
        gap = {(mean.x * side.count - side.of.x) * stretch,
               (mean.y * side.count - side.of.y) * stretch};
        if (round > 0) shift += share - __fdividef(side.count, all.count);
      } else {
        shift /= 2;
      }
      const bool last = round == rounds;
      plane = plane_of(mean, gap, shift, last);
      if (last) return plane;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::array<int4, 4> four = four_of(half);
        near[half] = __byte_perm(signs(plane.height(four[0]), plane.height(four[1])),
                                 signs(plane.height(four[2]), plane.height(four[3])), 0x5410);
      }
    }
  }

 private:
  /// Over a segment. Each of a block's threads has two of the features.
  struct Sum {
    float2 of;
    float count;
  };

  static FOVEA_INLINE unsigned member() { return threadIdx.x % kBlockThreads; }

  [[nodiscard]] FOVEA_INLINE std::array<int4, 4> four_of(int half) const {
    const auto token = [&](int i) { return tokens_[4 * half + i][threadIdx.x]; };
    return {token(0), token(1), token(2), token(3)};
  }

  static FOVEA_INLINE void transpose(unsigned* to, int a, int b, int c, int d) {
    const unsigned pairs[4] = {__byte_perm(a, b, 0x5140), __byte_perm(c, d, 0x5140),
                               __byte_perm(a, b, 0x7362), __byte_perm(c, d, 0x7362)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[i] = __byte_perm(pairs[i / 2 * 2], pairs[i / 2 * 2 + 1], i % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

  /// Two bytes, each -1 if its number is negative.
  static FOVEA_INLINE unsigned signs(int first, int second) {
    unsigned bytes = 0;
    asm("prmt.b32 %0, %1, %2, 0xfb;" : "=r"(bytes) : "r"(first), "r"(second));
    return bytes;
  }

  template <class Number, class Combine>
  static FOVEA_INLINE Number over_block(Number x, Combine combine) {
#pragma unroll
    for (int bit = 1; bit < kBlockThreads; bit *= 2)
      x = combine(x, __shfl_xor_sync(kAllLanes, x, bit));
    return x;
  }

  FOVEA_INLINE void clear(int turn) {
    int* own = storage_.sums[turn][threadIdx.x / kBlockThreads];
    own[member()] = own[kBlockThreads + member()] = own[2 * kBlockThreads] = 0;
  }

  /// Sums the tokens whose bytes are -1.
  FOVEA_INLINE Sum add_up(int turn, unsigned first, unsigned second) {
    const auto low = static_cast<int>(first & counted_[0]);
    const auto high = static_cast<int>(second & counted_[1]);
    const auto negated_sum = [&](int feature, int start) {
      return __dp4a(static_cast<int>(columns_[0][feature]), low,
                    __dp4a(static_cast<int>(columns_[1][feature]), high, start));
    };
    // A block's sums fit 16 bits. Its threads trade halves of what they have, down to a pair each.
    int pairs[kBlockThreads];
#pragma unroll
    for (int i = 0; i < kBlockThreads; ++i)
      pairs[i] = negated_sum(2 * i, negated_sum(2 * i + 1, 0) * 0x10000);
#pragma unroll
    for (int half = kBlockThreads / 2; half > 0; half /= 2) {
      const bool upper = (member() & half) != 0;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const int given = upper ? pairs[i] : pairs[i + half];
        pairs[i] = (upper ? pairs[i + half] : pairs[i]) + __shfl_xor_sync(kAllLanes, given, half);
      }
    }
    const int count =
        over_block(__dp4a(low, low, __dp4a(high, high, 0)), [](int a, int b) { return a + b; });
    const int even = static_cast<std::int16_t>(pairs[0]);
    int* sums = storage_.sums[turn][segment_];
    atomicSub(sums + member(), even);
    atomicSub(sums + kBlockThreads + member(), (pairs[0] - even) >> 16);
    if (member() == 0) atomicAdd(sums + 2 * kBlockThreads, count);
    __syncthreads();
    clear(turn == 0 ? 2 : turn - 1);
    return {
        {static_cast<float>(sums[member()]), static_cast<float>(sums[kBlockThreads + member()])},
        static_cast<float>(sums[2 * kBlockThreads])};
  }

  /// The plane across `gap`, the way between the two means, through `mean + shift * gap`.
  static FOVEA_INLINE Plane plane_of(float2 mean, float2 gap, float shift, bool ranks) {
    const auto sum = [](float x) { return over_block(x, [](float a, float b) { return a + b; }); };
    const float largest =
        over_block(fmaxf(fabsf(gap.x), fabsf(gap.y)), [](float a, float b) { return fmaxf(a, b); });
    const float scale = __fdividef(127, fmaxf(largest, 1e-6F));
    const float2 rounded{rintf(gap.x * scale), rintf(gap.y * scale)};
    const unsigned pair =
        __byte_perm(static_cast<int>(rounded.x), static_cast<int>(rounded.y), 0x40);
    const auto word =
        static_cast<int>(__byte_perm(pair, __shfl_xor_sync(kAllLanes, pair, 1), 0x5410));
    const auto word_of = [&](int i) { return __shfl_sync(kAllLanes, word, 2 * i, kBlockThreads); };
    Plane plane{.direction = {word_of(0), word_of(1), word_of(2), word_of(3)},
                .threshold = __float2int_ru(sum(rounded.x * fmaf(shift, gap.x, mean.x) +
                                                rounded.y * fmaf(shift, gap.y, mean.y)))};
    // The ranks span two gaps on either side.
    if (ranks)
      plane.slope = __fdividef(kRanks / 4.0F, fmaxf(sum(rounded.x * gap.x + rounded.y * gap.y), 1));
    return plane;
  }

  Storage& storage_;
  const HeldTokens& tokens_;
  /// The same bytes, with four tokens to a word.
  unsigned columns_[2][detail::clusters::kFeatures];
  unsigned counted_[2];
  int segment_;
};

}  // namespace fovea::cuda

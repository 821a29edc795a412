// How a head's tokens are ordered by content, as far as the backends share it. docs/sparse.md has
// the method.
//
// 1. A sample of the queries and keys gives each token 16 features, in which the distance between
//    two keys is how differently the queries score them, and likewise for two queries.
// 2. A tree of cuts, each along the direction that balanced 2-means finds, ends in blocks.
// 3. A block's summary weighs its keys as the mean query does.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "core/numerics.hpp"
#include "fovea/sparse.hpp"

namespace fovea::detail {

/// The tokens that stay exact.
struct SinkRanges {
  std::array<int, Clustered::kMaxSinks> starts{}, stops{};

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool has(int token) const {
    bool found = false;
    for (std::size_t i = 0; i < starts.size(); ++i) found |= token >= starts[i] && token < stops[i];
    return found;
  }
  bool operator==(const SinkRanges&) const = default;
};

/// Consecutive slots that the tree orders together.
struct Segment {
  /// Cuts fall on multiples of the largest of these that divides the segment: what one thread block
  /// of a GPU can order by itself; the query blocks that share their loads; a block.
  static constexpr int kChunk = 3072, kTile = 3 * kBlock;

  int begin = 0, end = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int size() const { return end - begin; }
  /// How many aligned runs of `unit` slots it touches.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int units(int unit) const {
    return begin < end ? ceil_div(end, unit) - begin / unit : 0;
  }
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool is_leaf() const { return units(kBlock) <= 1; }
  /// Where the second child begins, unless it is a leaf.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int cut() const {
    const auto at = [this](int unit) { return (begin / unit + (units(unit) + 1) / 2) * unit; };
    if (units(kChunk) > 1) return at(kChunk);
    return units(kTile) > 1 ? at(kTile) : at(kBlock);
  }
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr Segment child(bool second) const {
    return second ? Segment{cut(), end} : Segment{begin, cut()};
  }

  /// The slot of the `i`th of `count` samples. They are spread evenly, with a jitter by the golden
  /// ratio, so that they do not fall into one column of a video.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int sample(int i, int count) const {
    const std::uint64_t jitter = static_cast<std::uint32_t>(i) * 0x9e3779b9U;
    const std::uint64_t slots = size();
    return begin + static_cast<int>((i * slots + (jitter * slots >> 32)) / count);
  }
};

/// A batch entry's slots hold its sink tokens, then its other tokens, then its padding. Each part
/// starts in the caller's order.
struct Parts {
  int sinks = 0, present = 0, tokens = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int sink_blocks() const {
    return ceil_div(sinks, kBlock);
  }
  /// What the tree orders. The tokens that fill up the sink's last block are exact anyway.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr Segment clustered() const {
    return {sink_blocks() * kBlock < present ? sink_blocks() * kBlock : present, present};
  }
  /// Queries whose keys are padding may still be wanted, so they get a tree of their own. They
  /// enter no sample, and no mean that other queries are routed by.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr Segment padding() const {
    return {round_up(present, kBlock) < tokens ? round_up(present, kBlock) : tokens, tokens};
  }
};

namespace clusters {

constexpr int kFeatures = 16;
/// The most tokens that the means and covariances are taken from. Sample `i` of the queries comes
/// from the `i`th query head of the group, in turn. A number that is not finite counts as 0.
constexpr int kSamples = 1024;
/// How much the mean query counts in the keys' distance, beside the queries' covariance. It draws
/// the keys together that every query wants.
constexpr float kMeanQueryShare = 0.1F;
/// Rounds of subspace iteration, each of which refits the keys' features and then the queries'.
constexpr int kBasisRounds = 4;
/// Added to each pivot of its Cholesky factorisation, as a share of that diagonal entry.
constexpr float kRidge = 2e-3F;
/// Features are bytes, and 127 is this many standard deviations of the widest.
constexpr float kFeatureRange = 5;
/// The least rounds of 2-means for a cut of this many tokens, of which it sees at most a chunk.
/// Short segments settle sooner.
FOVEA_HOST_DEVICE constexpr int cut_rounds(int tokens) {
  if (tokens <= Segment::kTile) return 3;
  return tokens <= Segment::kChunk / 4 ? 5 : 8;
}

/// A fair coin, for the first guesses of the basis and of 2-means.
FOVEA_HOST_DEVICE constexpr bool coin(std::uint32_t i) {
  i = (i + 1) * 0x9e3779b1U;
  return ((i ^ i >> 15) * 0x85ebca6bU >> 20 & 1) != 0;
}

/// What a block's score gains in the ranking, because its summary stands in badly. `spread` is the
/// root mean square distance of its keys' features from their mean. Both are in natural-log units.
FOVEA_HOST_DEVICE inline float risk(float spread) {
  return spread < 1e30F ? spread / 2 + logf(spread + 0.1F) : 0;
}

}  // namespace clusters
}  // namespace fovea::detail

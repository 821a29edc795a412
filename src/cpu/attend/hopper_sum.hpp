// The softmax and the value product in E4M3, as Hopper's loop does them (cuda/sm90/quantized.cuh):
// its weights, its stretches and its truncating accumulator. Tests without a GPU thus see its
// error.
#pragma once

#include <array>

#include "cpu/attend/query_tile.hpp"

namespace fovea::cpu {

/// Two blocks of keys, whose masked scores lie in the tile. Either may have a `count` of zero.
struct KeyStep {
  std::array<KeyBlock, 2> blocks{};
  /// Every query sees every key that is not dropped, with its score unchanged.
  bool plain = true;
};

/// The sums of the open stretches. The tile holds those of the finished ones.
class HopperSum {
 public:
  void open(const TileJob& job);
  /// Says how many steps follow, in all.
  void expect(int steps);
  /// Without any keys, a step still counts towards its stretch's length.
  void add(const Kernel& kernel, const KeyStep& step, Tile& tile);
  /// Leaves the whole sums in the tile.
  void close(Tile& tile);

 private:
  /// As a warp does, the queries of a panel take their decisions together.
  using Warp = std::array<float, kPanel>;
  /// A GPU thread has 16 consecutive keys of each block, and four threads have a row.
  static constexpr int kThreads = kBlock / kPanel;

  /// What a warp finds in a step's scores.
  struct Survey {
    std::array<Warp, kThreads> peaks;
    Warp top;
    /// The weights can be made without exponentials; the scores fit under the references.
    bool bytes, fits;
    bool has_small_value, has_sink;
  };

  [[nodiscard]] Survey survey(const KeyStep& step, const Tile& tile, int first) const;
  void take_sinks(const KeyStep& step, const Warp& top, Tile& tile, int first);
  void restart(const Survey& found, const Tile& tile, int first);
  void raise(const Warp& top, int first);
  void weigh(const KeyStep& step, bool bytes, int first);
  void add_values(const Kernel& kernel, const KeyBlock& block, Tile& tile);
  [[nodiscard]] bool loses_too_much(const Tile& tile, int first) const;
  void close_stretch(Tile& tile, int first);
  /// Brings the tile's sums and a new one with this `reference` to the larger of their references,
  /// and returns what the new one is then worth.
  Warp share_reference(const float* reference, Tile& tile, int first);

  [[nodiscard]] float* ones() { return sums_[channels_]; }
  [[nodiscard]] const float* probe() const { return sums_[channels_ + 1]; }

  /// V's channels, and then a panel that starts with the ones and the probe.
  ScoreRow sums_[detail::kMaxQuantizedHeadDim + kPanel];  // NOLINT(*-avoid-c-arrays)
  std::array<float, kTileQueries> reference_, weight_;
  /// Relative to the tile's `max`: the weight that went through the accumulator, and its probe.
  std::array<float, kTileQueries> kept_ones_, kept_probe_;
  /// Null for a buffer of version 1.
  const float* leans_;
  float stretch_share_;
  int channels_, lanes_, stretch_, steps_;
  bool takes_bytes_;
};

}  // namespace fovea::cpu

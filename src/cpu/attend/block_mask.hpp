// What lengths, the key mask, causality, a window and a dense mask do to a step's scores.
#pragma once

#include "cpu/attend/query_tile.hpp"

namespace fovea::cpu {

class BlockMask {
 public:
  /// Looks at the masks of one block. `key_biases` must last until `apply`.
  void read(const TileJob& job, std::int64_t block, const Biases& key_biases);
  /// Leading keys that hold all that count, as whole panels. Zero means: skip the block.
  [[nodiscard]] int keys() const { return keys_; }
  /// Whether every query sees the whole block, but for dropped keys, with its scores unchanged.
  [[nodiscard]] bool is_plain(const TileJob& job) const;
  void apply(const TileJob& job, ScoreRow* rows) const;

 private:
  int read_dense(const TileJob& job, std::int64_t first_key, int count);

  /// The dense mask as [query][key], and as [key][query].
  std::array<Biases, kTileQueries> by_query_;
  std::array<std::array<float, kTileQueries>, kBlock> by_key_;
  const Biases* key_biases_;
  std::int64_t first_key_;
  int keys_;
  /// The first and the last key that the tile's first query sees, counted from this block.
  int horizon_, diagonal_;
  bool has_key_biases_, has_dense_biases_;
};

}  // namespace fovea::cpu

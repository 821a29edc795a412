// The seam between the loop, which is compiled once, and the kernels, which are compiled once per
// instruction set. It holds no functions: the linker keeps one copy of an inline function, and
// that could be the copy with instructions that this processor lacks. Hence also the C arrays.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/engine.hpp"
#include "core/numerics.hpp"

namespace fovea::cpu {

using detail::kBlock;
constexpr int kMaxChannels = detail::kMaxHeadDim;

/// A panel is the unit of packed data: `kPanel` keys of K, or `kPanel` channels of a block of V.
/// It is stored as [depth][kPanel], where depth is the axis that the product sums over. bf16 and
/// INT8 keep 2 and 4 consecutive depths together in a 32-bit word, as the dot instructions ask.
constexpr int kPanel = 16;

/// The most queries of a tile. Each key block is fetched and widened once for all of them; a walk
/// with a list per `kBlock` queries uses tiles of that many.
constexpr int kTileQueries = 2 * kBlock;

/// Words from one row of a tile to the next: an odd number of cache lines, to use every cache set.
constexpr int kPitch = kTileQueries + 16;

/// INT8 keys are stored with this added: x86 multiplies an unsigned byte by a signed one.
constexpr int kKeyOffset = 128;

enum class Coding : std::uint8_t { kFloat32, kFloat16, kBFloat16, kInt8, kFp8 };

// NOLINTBEGIN(*-avoid-c-arrays)

/// One key's scores with the queries of a tile.
using ScoreRow = float[kPitch];

/// The state of up to `kTileQueries` queries. Queries lie along the vector lanes, so that the
/// softmax needs no operation across lanes and both products broadcast their packed operand.
struct alignas(64) Tile {
  /// Floats, or words of bf16 or INT8 if the kernel multiplies those.
  float queries[kMaxChannels][kPitch];
  /// The scores of a key block, and then its weights. Skip-softmax holds two blocks' at once.
  ScoreRow scores[detail::kSkipKeys];
  /// Weighted sums of values, relative to `max`.
  float out[kMaxChannels][kPitch];
  /// One panel as floats, for kernels that cannot multiply its coding.
  float widened[kMaxChannels][kPanel];
  /// Takes a product with a key to log2 units.
  float factor[kTileQueries];
  /// What `kKeyOffset` adds to each INT8 product.
  std::int32_t excess[kTileQueries];
  float max[kTileQueries];
  /// Sums of the weights before and after rounding: the first for the LSE, the second for `out`.
  float sum[kTileQueries], rounded_sum[kTileQueries];
  /// What the last block's new `max` does to the earlier sums.
  float decay[kTileQueries];
  int count;
  /// Channels of Q and K, and of V, with their padding.
  int depth, channels;
  Coding key_coding, value_coding;
};

/// The state of a tile of queries in a backward pass.
struct alignas(64) GradientTile {
  /// Its scores are those of the forward pass.
  Tile forward;
  /// Attention with K and V exchanged. Its queries are dO, its scores dP and then dS, and its
  /// output is dQ.
  Tile reverse;
  /// Q and dO again, as floats with the channels along the lanes.
  ScoreRow q_rows[kTileQueries], d_out_rows[kTileQueries];
  /// In log2 units, and +inf for a query with no keys.
  float lse[kTileQueries];
  /// The mean of dP under a query's weights, less the gradient of its LSE, times the scale.
  float delta[kTileQueries];
};
static_assert(detail::kMaxBackwardHeadDim <= kPitch, "a token must fit a ScoreRow");

/// The value of each E4M3 code.
struct Fp8Table {
  float values[256];
};
extern const Fp8Table kFp8Table;

/// Up to `kPanel` channels of a block of E4M3 values, as floats.
struct alignas(64) ValuePanel {
  float of[kBlock][kPanel];
  /// A multiple of 4.
  int channels;
};

// NOLINTEND(*-avoid-c-arrays)

struct KeyBlock {
  const std::byte* keys;
  /// One per key, and negative if its value is small; null in exact attention.
  const float* key_scales;
  const std::byte* values;
  /// Its rows of `Tile::scores`.
  ScoreRow* scores;
  /// Keys to work on, a multiple of `kPanel`.
  int count;
  /// Bytes from this block to the next of the walk, which is prefetched.
  std::ptrdiff_t ahead;
};

/// A block in a backward pass: as each of the two tiles scored it, and its keys' sums of dK and dV,
/// in rows of `Tile::channels`.
struct GradientBlock {
  KeyBlock forward, reverse;
  float *dk, *dv;
};

struct Kernel {
  /// Which codings it multiplies as they are. It widens the others to floats.
  bool multiplies_bf16, multiplies_int8;
  /// Its INT8 product saturates unless each pair of a query's channels sums to at most 128.
  bool limits_pairs;
  /// Fills `KeyBlock::scores`.
  void (*score)(Tile&, const KeyBlock&);
  /// Takes each of the block's scores s to limit * tanh(s / limit).
  void (*cap)(const Tile&, const KeyBlock&, float limit);
  /// Folds the block's scores and values into the running softmax.
  void (*accumulate)(Tile&, const KeyBlock&);
  /// Adds what the tile and the block give each other's gradients.
  void (*differentiate)(GradientTile&, const GradientBlock&);
  /// Adds a block's E4M3 weights times its values to a row of sums for each channel, as Hopper
  /// does. All must be finite.
  void (*multiply_truncating)(const ScoreRow* weights, const ValuePanel&, ScoreRow* sums,
                              int lanes);
};

extern const Kernel kPortableKernel;
/// These exist only on x86-64.
extern const Kernel kAvx2Kernel, kAvx512Kernel, kAvx512VnniKernel, kAvx512Bf16Kernel;

}  // namespace fovea::cpu

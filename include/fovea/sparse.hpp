// Ways of leaving blocks of the score matrix out. Each works in 16 and in 8 bits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "fovea/tensor.hpp"

namespace fovea {

/// The tokens of a video or image, which lie in raster order: frame, then row, then column.
struct Grid {
  std::int64_t frames = 1, rows = 1, columns = 1;
};

/// Video Sparse Attention (arXiv 2505.13389), for checkpoints trained with it. Each tile of tokens
/// attends to the tiles that its mean query scores highest. Needs `Options::grid`.
struct Vsa {
  /// A count of tokens, such as text, that are exact as keys and as queries; or a reference video,
  /// of whose tiles each query keeps the best.
  using Segment = std::variant<std::int64_t, Grid>;
  static constexpr std::size_t kMaxSegments = 32;

  /// The share of the grid's tiles left out, from 0 to 1.
  double sparsity = 0.9;
  /// It holds a multiple of 64 tokens, up to 1024.
  Grid tile{4, 4, 4};
  /// What comes before the grid's tokens, in order. Each segment has tiles of its own, and may be
  /// empty.
  std::array<Segment, kMaxSegments> prefix{};
  /// The share of each reference video's tiles left out, unless it is `sparsity`.
  std::optional<double> reference_sparsity{};
};

/// The sparse part of SLA (arXiv 2509.24006), for checkpoints trained with it. Each block of
/// consecutive queries attends to the key blocks that its mean scores highest, and to no others.
struct Sla {
  /// The share of key blocks left out, from 0 to 1. What is kept is rounded down.
  double sparsity = 0.85;
  /// Tokens to a block: multiples of 64, up to 1024.
  std::int64_t query_block_size = 128, key_block_size = 64;
};

/// Whose spread sets SOL's threshold: each channel's alone, or that of the scores themselves.
enum class SolThreshold : std::uint8_t { kDiag, kExact };

/// The order in which SOL cuts tokens into blocks. All but `kNative` need `Options::grid`.
enum class TokenOrder : std::uint8_t { kNative, kMorton, kHilbert };

struct TokenRange {
  std::int64_t start = 0, stop = 0;
};

/// Sol-Attn (arXiv 2607.24027), which needs no training. Key blocks that score above a threshold
/// are exact; each of the others stands in as one key, its mean.
struct Sol {
  /// The threshold, in standard deviations above the mean block score. Larger is sparser.
  double tau = 1.0;
  SolThreshold thresh_type = SolThreshold::kDiag;
  /// Tokens, such as text, whose blocks are always exact: as keys and as queries.
  std::optional<TokenRange> sink{};
  TokenOrder token_order = TokenOrder::kNative;
};

/// Needs no training and no grid. Each head's tokens are ordered by their content, so that a block
/// holds keys that are wanted together. The best blocks are exact; each of the others stands in as
/// one key, its summary. The idea is Spark-Attn's (arXiv 2611.24256).
struct Clustered {
  static constexpr std::size_t kMaxSinks = 8;

  /// The share of the key blocks outside the sinks that each block of queries keeps: above 0, and
  /// at most 1.
  double density = 0.15;
  /// Keys, such as text, that are always exact; so are these queries, if there are as many queries
  /// as keys. The ranges may be empty, and may overlap.
  std::array<TokenRange, kMaxSinks> sinks{};
};

/// BLASST (arXiv 2512.12087). Computes all scores, but leaves out a tile of 64 queries by 128 keys
/// if, in every row, its best weight is below `threshold_scale_factor / keys` of the best so far.
struct SkipSoftmax {
  /// Zero or less skips nothing.
  double threshold_scale_factor = 0;
};

/// The caller's own pattern, given as `Inputs::pattern`.
struct BlockSparse {
  /// Tokens to a block of queries or keys: a multiple of 64.
  int block_size = 64;
  /// The summaries are means of the keys that the mask and the lengths keep, and weigh as much as
  /// those, like SOL's proxies. It needs blocks of 64.
  bool masked_summaries = false;
};

using Sparse = std::variant<Vsa, Sol, Clustered, SkipSoftmax, BlockSparse, Sla>;

enum class PatternFormat : std::uint8_t { kMask, kBsr, kBits };

/// Which key blocks each query block visits. The batch axis may be 1, and the head axis 1, the
/// number of key heads or the number of query heads.
struct BlockPattern {
  PatternFormat format = PatternFormat::kMask;
  /// kMask: boolean, broadcastable to [B,H,Nq,Nk].
  /// kBsr: int32 [B,H,Nq+1], offsets into `indices`.
  /// kBits: int32 [B,H,Nq,ceil(Nk/32)]; bit r of word w is block 32w+r.
  Tensor blocks{};
  /// kBsr: int32, flat, strictly increasing within a row. A malformed row gives NaN.
  std::optional<Tensor> indices{};
  /// The mean key and value of each block, like K but with Nk tokens. With them, a block that is
  /// not visited stands in as one key, weighted by its size.
  std::optional<Tensor> k_summary{}, v_summary{};
};

/// Throws ValueError unless the settings are in range.
void validate(const Sparse& sparse);

/// Evaluates a checkpoint's calibration formula, such as "a * exp(b * target_sparsity)", to give
/// `SkipSoftmax::threshold_scale_factor`. The formula is parsed as arithmetic, and never run.
/// It may hold numbers, names, + - * / **, parentheses, exp, log, sqrt and pow, in at most 1024
/// bytes and 32 levels. Throws ValueError unless it uses `target_sparsity` and every step is
/// finite.
double calibrated_threshold(std::string_view formula,
                            const std::map<std::string, double>& coefficients,
                            double target_sparsity);

}  // namespace fovea

// Sparse attention as the backends see it: checked settings, and the tensors that go with them.
#pragma once

#include <cstdint>

#include "core/sparse/token_order.hpp"
#include "core/views.hpp"
#include "fovea/sparse.hpp"

namespace fovea::detail {

/// Skip-softmax decides on tiles of kBlock queries by this many keys, counted from key 0.
constexpr int kSkipKeys = 128;
/// Added to the variance of SOL's block scores, in log2 units.
constexpr float kSolEpsilon = 1e-6F;

struct Sparsity {
  enum class Kind : std::uint8_t { kDense, kPattern, kVsa, kSol, kSkip };

  Kind kind = Kind::kDense;
  /// Of the queries and of the keys alike.
  Ordering order;
  /// Tokens to a block of the routes and of the proxies. Only a pattern's is not kBlock.
  int block_size = kBlock;
  /// A key block that is not visited stands in as one key: for SOL, and a pattern with summaries.
  bool proxies = false;
  /// A proxy weighs as much as its block's keys that are present, and not as the whole block.
  bool masked_proxies = false;
  /// Only the routes are wanted: V, the gates, the summaries and the result are absent.
  bool routes_only = false;

  /// VSA: the tiles that each query tile keeps, and whether there is a coarse term.
  int kept_tiles = 0;
  bool coarse = false;

  /// SOL. An empty sink is none.
  float tau = 0;
  SolThreshold threshold = SolThreshold::kDiag;
  int sink_begin = 0, sink_end = 0;

  /// Skip-softmax: not negative. The threshold is min(1, skip_factor / the entry's key length).
  float skip_factor = 0;

  /// Blocks of the routes along a sequence.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr int blocks(std::int64_t tokens) const {
    return static_cast<int>(ceil_div<std::int64_t>(order.slots(tokens), block_size));
  }
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool in_sink(int block) const {
    return sink_begin < sink_end && block >= sink_begin / kBlock &&
           block <= (sink_end - 1) / kBlock;
  }
  /// The pairs that SOL computes exactly whatever they score.
  [[nodiscard]] FOVEA_HOST_DEVICE constexpr bool always_exact(int query_block,
                                                              int key_block) const {
    return (query_block - key_block <= 1 && key_block - query_block <= 1) || in_sink(query_block) ||
           in_sink(key_block);
  }
};

/// A BlockPattern. A broadcast axis has stride 0.
struct PatternView {
  PatternFormat format = PatternFormat::kMask;
  const void* data = nullptr;
  /// `column_stride` steps over a mask's blocks, or over words of bits.
  std::int64_t batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;
  /// Query head h uses the pattern's head h / heads_per_pattern.
  int heads_per_pattern = 1;
  const std::int32_t* indices = nullptr;
  std::int64_t index_count = 0, index_stride = 0;

  [[nodiscard]] FOVEA_HOST_DEVICE std::int64_t row_offset(std::int64_t batch, std::int64_t head,
                                                          std::int64_t row) const {
    return batch * batch_stride + head / heads_per_pattern * head_stride + row * row_stride;
  }
};

/// The tensors of a sparse call, beyond those of a dense one. Null `data` is absent.
struct SparseArgs {
  PatternView pattern;
  View k_summary, v_summary;
  View gate, fine_gate;
  /// With `routes_only`: contiguous [B,H,Nq,Nk] in blocks of `block_size`, every byte set to 0
  /// or 1.
  std::uint8_t* routes = nullptr;
};

}  // namespace fovea::detail

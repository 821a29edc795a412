// What an attention call computes, and with which arithmetic.
#pragma once

#include <cstdint>
#include <optional>

#include "fovea/sparse.hpp"

namespace fovea {

/// Axis order of Q, K, V and the output: [B,S,H,D] or [B,H,S,D].
enum class Layout : std::uint8_t { kNHD, kHND };

/// A family of kernels. `kAuto` follows a fixed table from the tensors' device.
enum class Backend : std::uint8_t { kAuto, kCpu, kSm90, kSm80, kSm86 };

enum class QkFormat : std::uint8_t { kInt8, kFp8 };

/// Number format of the probabilities and values. `kAuto` is the backend's fastest.
enum class PvFormat : std::uint8_t { kAuto, kFp8, k16Bit };

/// An 8-bit recipe, after SageAttention (arXiv 2410.02367 and 2411.10958).
struct Sage {
  QkFormat qk = QkFormat::kInt8;
  PvFormat pv = PvFormat::kAuto;
  /// Consecutive queries that share a scale: 1.
  int q_block = 1;
  /// Consecutive keys that share a scale: 1, 4 or 16 (the default) for INT8; 1 or 4 (the default)
  /// for FP8.
  std::optional<int> k_block{};
  /// Channels of V that share a scale: 1.
  int v_block = 1;
  /// Subtract the means of K and V over tokens before rounding, and account for them afterwards.
  bool smooth = true;
  /// Rotate Q and K by a Hadamard matrix, which spreads large channels over all of them.
  bool rotate = true;
};

/// How many keys a query sees before and after its own position, which is aligned as for `causal`.
struct Window {
  static constexpr std::int64_t kUnlimited = -1;

  std::int64_t left = kUnlimited, right = kUnlimited;

  bool operator==(const Window&) const = default;
};

struct Options {
  /// Empty is exact attention.
  std::optional<Sage> quant{};
  Layout layout = Layout::kNHD;
  /// Multiplies the scores. Any finite value; the default is 1 / sqrt(head size).
  std::optional<double> scale{};
  /// Query i sees keys j <= i + Sk - Sq, with `kv_lengths` in place of Sk where it is given.
  bool causal = false;
  Backend backend = Backend::kAuto;
  /// Empty is dense attention. Only `plan` and `plan_route` take a sparse mode.
  std::optional<Sparse> sparse{};
  std::optional<Grid> grid{};
  /// It also works without `causal`.
  Window window{};
  /// A positive c: a scaled score s becomes c * tanh(s / c), before any mask is added.
  std::optional<double> softcap{};
  /// Only for `plan_backward`: sum in a fixed order, so that equal inputs give equal bits. The
  /// forward pass and the CPU always do.
  bool deterministic = false;
  /// Another stream's kernel, such as a transfer, holds some of the GPU's multiprocessors. Hopper
  /// then deals its tiles to the others. That may change the rounding.
  bool shares_gpu = false;
};

/// Throws ValueError unless `recipe` is one that fovea has. Returns it with `k_block` filled in.
Sage resolve(const Sage& recipe);

}  // namespace fovea

// What diffusion transformers do to Q and K before attention: an RMS norm, then a rotation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "fovea/options.hpp"
#include "fovea/tensor.hpp"

namespace fovea {

/// Which two channels the angle i of R rotates: (2i, 2i + 1), or (i, i + R).
enum class RopePairs : std::uint8_t { kInterleaved, kSplit };

/// Each tensor is bf16, fp16 or fp32, with any strides.
struct NormRope {
  /// [D] normalises each head alone, and [H * D] a token's heads together. Absent for no norm.
  std::optional<Tensor> weight{};
  /// Added to the mean square.
  double eps = 1e-6;
  /// Both or neither. They broadcast to the input's shape, with R in place of D, and turn a head's
  /// first 2R channels. R is from 1 to D/2.
  std::optional<Tensor> cos{}, sin{};
  RopePairs pairs = RopePairs::kInterleaved;
};

/// Normalises and rotates `x` into `out`, of the same shape, in one pass that computes in fp32.
/// The head size is even. Like the stages of attention.hpp, it only queues work.
void norm_rope(const Tensor& x, const NormRope& how, const Tensor& out,
               Layout layout = Layout::kNHD, Stream stream = {});

/// Each has the shape of the input that it is named for, and any floating-point type and strides.
struct NormRopeGradients {
  Tensor x;
  /// Absent if it is not wanted. The call then needs no workspace.
  std::optional<Tensor> weight{};
};

/// The size of the workspace of `norm_rope_backward`.
[[nodiscard]] std::size_t norm_rope_backward_bytes(const Tensor& x, Layout layout = Layout::kNHD);

/// Writes the gradients of the call `norm_rope(x, how, out)`, given that of its output. Equal
/// inputs give equal bits. Without a weight, the values of `x` are not read.
void norm_rope_backward(const Tensor& x, const NormRope& how, const Tensor& out_grad,
                        const NormRopeGradients& grads, Buffer workspace = {},
                        Layout layout = Layout::kNHD, Stream stream = {});

}  // namespace fovea

// A batch of requests of different lengths, whose queries are packed end to end.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "fovea/tensor.hpp"

namespace fovea {

/// A finite number, or an fp32 tensor of one element, which is read only on the device.
using Scale = std::variant<double, Tensor>;

/// Makes K and V caches of pages: [pages,N,Hkv,D], or [pages,Hkv,N,D] in layout HND, where N is at
/// least 1. Q and the caches may each be E4M3. `Inputs::kv_lengths` is needed.
struct Pages {
  /// int32 [B,M], or [B,2,M] with K's pages and then V's. Key j of request b is slot j % N of the
  /// page in column j / N. Entries and slots past a request's length never affect the result.
  Tensor block_table{};
  /// They multiply the scores and the output, as when the caches hold K / k_scale and V / v_scale.
  Scale k_scale = 1.0, v_scale = 1.0;
  /// The output is E4M3, which saturates. Otherwise it is bf16, fp16 or fp32, whatever Q is.
  bool fp8_output = false;
  /// No less than the sum of the lengths. A call that copies its keys, as 8-bit attention does,
  /// then has room for so many, and not for `max_kv_len` in every request.
  std::optional<std::int64_t> total_kv_len{};
};

/// Makes Q and the output [T,H,D] and the LSE [H,T]. Rows outside every request give zeros and an
/// LSE of -inf. Set one of `cu_seqlens_k` and `pages`. A plan fixes the numbers that the host
/// holds.
struct Requests {
  /// int32 [B+1], ascending within [0,T]: request b has the rows from entry b up to entry b + 1.
  Tensor cu_seqlens_q{};
  /// No request has more queries, or more keys.
  std::int64_t max_q_len = 0, max_kv_len = 0;
  /// Likewise for K and V, which are then [Tk,Hkv,D]. `Inputs::kv_lengths` may shorten each span.
  std::optional<Tensor> cu_seqlens_k{};
  std::optional<Pages> pages{};
};

}  // namespace fovea

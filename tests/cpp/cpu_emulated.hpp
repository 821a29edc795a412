// The steps of the avx512_bf16 kernel with its two dot instructions written out from their
// definitions, so that any processor can test their packing and rounding.
#pragma once

#include <bit>
#include <cstdint>

#include "arrays.hpp"
#include "core/plan/plan.hpp"
#include "cpu/kernels/step.hpp"
#include "cpu/stages.hpp"

namespace fovea::test {

struct EmulatedIsa {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = std::int32_t __attribute__((vector_size(16)));
  struct Mode {};
  static constexpr int kRows = 8;
  static constexpr int kVectors = 2;
  static constexpr bool kLimitsPairs = false;

  static Floats max(Floats a, Floats b) { return a > b ? a : b; }
  static Floats widen_fp16(const void* source) {
    Floats values{};
    for (int i = 0; i < 4; ++i) {
      const std::uint16_t code = static_cast<const std::uint16_t*>(source)[i];
      values[i] = static_cast<float>(Float16Format::of(DType::kFloat16).decode(code));
    }
    return values;
  }
  /// VDPBF16PS: the high halves, then the low ones.
  static Floats dot_bf16(Floats sums, Ints a, Ints b) {
    sums += std::bit_cast<Floats>(a >> 16 << 16) * std::bit_cast<Floats>(b >> 16 << 16);
    return sums + std::bit_cast<Floats>(a << 16) * std::bit_cast<Floats>(b << 16);
  }
  /// VPDPBUSD: unsigned bytes times signed ones.
  static Ints dot_int8(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    for (int shift = 0; shift < 32; shift += 8) {
      sums += ((unsigned_bytes >> shift) & 0xff) * (signed_bytes << (24 - shift) >> 24);
    }
    return sums;
  }
};

/// As `fovea::attention`, on the emulated kernel.
inline void emulated_attention(const Plan& plan, const Inputs& inputs, const Outputs& outputs,
                               Buffer workspace) {
  using namespace detail;
  const PlanData& data = plan.data();
  const Call call{
      .layout = data.call.layout, .inputs = inputs, .out = outputs.out, .lse = outputs.lse};
  const Task task = task_of(call, data.problem, data.kernel, workspace.data,
                            static_cast<std::byte*>(workspace.data) + data.scratch_offset, {});
  cpu::prepare_blocks(task);
  cpu::run_tiles(task, cpu::Step<EmulatedIsa>::kernel(), 1);
}

}  // namespace fovea::test

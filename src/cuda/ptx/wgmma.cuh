// Warpgroup matrix products, over CUTLASS's instruction wrappers.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/device.cuh"

namespace fovea::cuda {

namespace gmma = cute::SM90::GMMA;

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarp;

/// In shared memory a 16-bit matrix is panels of 64 channels: [panel][token][128 bytes], swizzled.
constexpr int kRowBytes = 128;
constexpr int kBoxBytes = kBlock * kRowBytes;

/// Tells wgmma where a matrix lies in shared memory.
class Descriptor {
 public:
  /// Rows of `row_bytes` in core-matrix order.
  static FOVEA_INLINE Descriptor core_matrices(const void* data, int row_bytes) {
    return {data, 128, 8 * row_bytes, 0};
  }

  /// Panels of 128-byte rows with TMA's 128-byte swizzle, `panel_bytes` apart. Within one, each
  /// 8 rows start `stride_bytes` after the last.
  static FOVEA_INLINE Descriptor swizzled(const void* data, int panel_bytes,
                                          int stride_bytes = 8 * kRowBytes) {
    return {data, panel_bytes, stride_bytes, 1};
  }

  /// The descriptor's bits, for the matrix `bytes` further on.
  [[nodiscard]] FOVEA_INLINE std::uint64_t at(int bytes) const {
    return std::uint64_t{high_} << 32 | (low_ + bytes / 16);
  }

 private:
  FOVEA_INLINE Descriptor(const void* data, int leading_bytes, int stride_bytes, unsigned swizzle)
      : low_((shared_address(data) & 0x3ffff) / 16 | leading_bytes / 16 << 16),
        high_(stride_bytes / 16 | swizzle << 30) {}

  std::uint32_t low_, high_;
};

/// Stops the compiler from moving uses of these registers across a product that is in flight.
template <class T, int N>
FOVEA_INLINE void pin(T (&registers)[N]) {
#pragma unroll
  for (T& value : registers) cute::warpgroup_fence_operand(value);
}

/// Issues `d = operands... + (accumulate ? d : 0)`.
template <class Op, class T, int N, class... Operands>
FOVEA_INLINE void wgmma(T (&d)[N], bool accumulate, const Operands&... operands) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    using Register = std::remove_extent_t<typename Op::CRegisters>;
    Op::fma(operands..., reinterpret_cast<Register&>(d[I])...,
            accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, N>{});
}

/// Starts the products that `issue` issues. Nothing may touch their sums until `await_wgmma`.
FOVEA_INLINE void start_wgmma(auto issue) {
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
}

/// Waits for all but the `Later` products that were started last.
template <int Later = 0, class T, int N>
FOVEA_INLINE void await_wgmma(T (&d)[N]) {
  cute::warpgroup_wait<Later>();
  pin(d);
}

// A warpgroup gives registers back to its thread block, or waits to take more.
template <int Registers>
FOVEA_INLINE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
FOVEA_INLINE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// The `Index`th of `Choices`.
template <int Index, class... Choices>
using Pick = std::tuple_element_t<Index, std::tuple<Choices...>>;

}  // namespace fovea::cuda

// A family of attention kernels, as the engine sees it. Each family's kernels.hpp says which
// kernels it has; the dispatch, the instantiations and the refusals all follow from that.
#pragma once

#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// A number format: of every operand, or of the scores' operands and then of the values'.
enum class Numbers : std::uint8_t { kBf16, kFp16, kInt8Fp8, kFp8Fp8, kInt8Fp16, kFp8Fp16 };

constexpr bool is_exact(Numbers numbers) {
  return numbers == Numbers::kBf16 || numbers == Numbers::kFp16;
}

/// A key walk together with a score modifier.
enum class Variant : std::uint8_t { kPlain, kGeneral, kSkip, kRouted };

struct Kernel {
  Numbers numbers;
  /// Padded.
  int head_dim;
  Variant variant;
  /// It looks up each key by itself, and widens E4M3. If general, its tiles may have several heads.
  bool gathers = false;
  /// It is tiled, and it sums, as suits a GeForce card.
  bool desktop = false;
};

constexpr bool may_gather(Kernel kernel) {
  return is_exact(kernel.numbers) &&
         (kernel.variant == Variant::kGeneral || kernel.variant == Variant::kSkip);
}

/// The other kernels that read pages look up one key in so many, and take the rest from its page.
constexpr int kPageRun = 16;

/// Whether a step's value product accumulates in fp16, which GeForce cards do at twice the rate.
constexpr bool sums_in_halves(Kernel kernel) {
  return kernel.desktop && kernel.head_dim <= kMaxSparseHeadDim &&
         (kernel.numbers == Numbers::kInt8Fp8 || kernel.numbers == Numbers::kInt8Fp16) &&
         (kernel.variant == Variant::kPlain || kernel.variant == Variant::kRouted);
}

struct LoopInput;
namespace backward {
struct Sweep;
}

struct Family {
  Backend backend;
  /// As the backend is spelled in options.
  const char* name;
  /// Thread blocks that a multiprocessor runs at once, in dense attention.
  int residents;
  /// Whether it can make E4M3 weights from INT8 scores without exponentials.
  bool byte_weights;
  /// Whether an E4M3 cache takes the fp16 kernel even beside bf16 queries, which that kernel then
  /// scales into fp16. Widening to bf16 takes four times the instructions.
  bool widens_to_fp16 = false;
  /// Whether its launches can overlap, as `choose_tail` needs.
  bool takes_tails = false;
  /// See `Kernel::desktop`.
  bool desktop = false;
  /// The family has a kernel for each padded head size up to this one. 0 declines the variant.
  int (*widest_head)(Numbers numbers, Variant variant);
  /// The queries to a tile.
  int (*tile_rows)(Kernel kernel);
  /// Key blocks to a step, if the query blocks of a routed tile share their loads; otherwise 0.
  int (*shared_step_blocks)(Kernel kernel);
  /// Whether the exact kernel can read this tensor where it lies.
  bool (*reads_in_place)(const detail::View& view, const detail::Shape& shape);
  void (*launch)(Kernel kernel, const LoopInput& in);
  /// The backward loop, if the family has one.
  void (*sweep)(const backward::Sweep& sweep, const KvFormat& format, Stream stream) = nullptr;

  [[nodiscard]] Kernel kernel_for(const detail::Problem& problem) const;
  void attend(const LoopInput& in) const;
  /// Throws NotImplementedError, naming what is missing, unless the family has a kernel for this.
  void require(const detail::Problem& problem) const;
  /// The tiles of that kernel, with the keys unsplit.
  [[nodiscard]] Division divide(const detail::Problem& problem) const;
  /// Its name, and why it is the one.
  [[nodiscard]] detail::KernelChoice describe(const detail::Problem& problem) const;
};

namespace sm90 {
Family family();
}
namespace sm80 {
Family family(bool desktop);
}

/// Whether each thread's keys of a block have one scale.
inline bool has_shared_scales(const KvFormat& format) { return format.k_block == kSharedScaleKeys; }

}  // namespace fovea::cuda

#include "core/engine.hpp"

#include <omp.h>

#include <algorithm>
#include <cstring>

#include "cpu/kernels/dispatch.hpp"
#include "cpu/prepare/layout.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

/// `KernelChoice::token` is threads * kKernelSlots + the kernel's index.
constexpr int kKernelSlots = 16;

std::string arithmetic_of(const KvFormat& format) {
  if (!format.quantized) return "exact";
  return std::string(format.qk == QkFormat::kInt8 ? "int8" : "fp8") +
         (format.pv == PvFormat::kFp8 ? "_pv_fp8" : "_pv_16bit");
}

const char* suffix_of(detail::Sparsity::Kind kind) {
  using enum detail::Sparsity::Kind;
  switch (kind) {
    case kPattern:
      return "_block_sparse";
    case kVsa:
      return "_vsa";
    case kSol:
      return "_sol";
    case kSkip:
      return "_skip_softmax";
    case kDense:
      break;
  }
  return "";
}

/// All of a choice but the size of its scratch.
detail::KernelChoice choose_kernel(const detail::Problem& problem) {
  const auto [index, forced] = select_kernel();
  const std::string& name = runnable_kernels()[index].name;
  const auto threads =
      static_cast<int>(std::clamp<std::int64_t>(tile_count(problem), 1, omp_get_max_threads()));
  const std::string why = forced ? std::string("the kernel that ") + kKernelVariable + " names"
                                 : "the fastest kernel that this processor can run";
  return {.name = name + "_" + arithmetic_of(problem.kv) + suffix_of(problem.sparse.kind),
          .reason = name + " is " + why + ". It runs on " + std::to_string(threads) +
                    (threads == 1 ? " thread." : " threads."),
          .token = threads * kKernelSlots + index};
}

int threads_of(const detail::KernelChoice& choice) { return choice.token / kKernelSlots; }

const Kernel& kernel_of(const detail::KernelChoice& choice) {
  return *runnable_kernels()[choice.token % kKernelSlots].kernel;
}

class CpuEngine final : public detail::Engine {
 public:
  [[nodiscard]] Backend backend() const override { return Backend::kCpu; }

  [[nodiscard]] bool reads_in_place(const detail::View& /*view*/,
                                    const detail::Shape& /*shape*/) const override {
    return false;
  }

  [[nodiscard]] KvFormat complete(KvFormat format) const override {
    if (format.quantized && format.pv == PvFormat::kAuto) format.pv = PvFormat::k16Bit;
    format.packing = 0;
    format.bytes = KvLayout(format).bytes;
    return format;
  }

  [[nodiscard]] detail::KernelChoice choose(const detail::Problem& problem) const override {
    detail::KernelChoice choice = choose_kernel(problem);
    choice.scratch_bytes = threads_of(choice) * scratch_bytes_per_thread();
    return choice;
  }

  [[nodiscard]] detail::KernelChoice choose_sparse(const detail::Problem& problem) const override {
    detail::KernelChoice choice = choose_kernel(problem);
    choice.scratch_bytes = sparse_workspace_bytes(problem, threads_of(choice));
    return choice;
  }

  void norm_rope(const detail::NormRopeArgs& args, detail::Queue /*queue*/) const override {
    norm_rope_tokens(args);
  }

  void prepare(const KvFormat& format, const detail::PrepareArgs& args,
               detail::Queue /*queue*/) const override {
    prepare_blocks(format, args);
  }

  void attend(const detail::Problem& problem, const detail::KernelChoice& kernel,
              const detail::AttendArgs& args, detail::Queue /*queue*/) const override {
    attend_tiles(problem, kernel_of(kernel), threads_of(kernel), args);
  }

  void attend_sparse(const detail::Problem& problem, const detail::KernelChoice& kernel,
                     const detail::PrepareArgs& keys, const detail::AttendArgs& args,
                     const detail::SparseArgs& sparse, detail::Queue /*queue*/) const override {
    attend_sparse_tiles(problem, kernel_of(kernel), threads_of(kernel), keys, args, sparse);
  }

  void finish(std::span<const detail::Result> parts, const detail::Shape& shape,
              const detail::Result& merged, detail::Queue /*queue*/) const override {
    merge_parts(parts, shape, merged);
  }

  bool read(void* host, const void* source, std::size_t bytes,
            detail::Queue /*queue*/) const override {
    std::memcpy(host, source, bytes);
    return true;
  }
};

}  // namespace

const detail::Engine& engine() {
  static const CpuEngine instance;
  return instance;
}

}  // namespace fovea::cpu

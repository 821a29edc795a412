
#include <omp.h>

#include "core/plan/format.hpp"
#include "cpu/kernels/dispatch.hpp"
#include "cpu/prepare/prepared.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

/// `KernelChoice::token` is threads * kKernelSlots + the kernel's index.
constexpr int kKernelSlots = 16;

std::string arithmetic_of(const KvFormat& format) {
  if (!format.quantized) return "exact";
  return std::string(detail::name_of(format.qk)) + "_pv_" + detail::name_of(format.pv);
}

/// The index of the kernel that `kKernelVariable` names, if it is set.
std::optional<int> forced_kernel() {
  const char* wanted = std::getenv(kKernelVariable);  // NOLINT(concurrency-mt-unsafe)
  if (wanted == nullptr || *wanted == '\0') return std::nullopt;
  std::string names;
  for (int index = 0; const NamedKernel& kernel : runnable_kernels()) {
    if (kernel.name == wanted) return index;
    names += (index++ == 0 ? "" : ", ") + kernel.name;
  }
  throw ValueError(
      std::string(kKernelVariable) + " is \"" + wanted +
      "\", which is no kernel that this processor can run; unset it or use one of: " + names);
}

/// The kernel and the threads for so many `jobs`. The kernel's name ends in `work`.
detail::KernelChoice choose_kernel(const std::string& work, std::int64_t jobs) {
  const std::optional<int> forced = forced_kernel();
  const int index = forced.value_or(0);
  const std::string& name = runnable_kernels()[index].name;
  const auto threads = static_cast<int>(std::clamp<std::int64_t>(jobs, 1, omp_get_max_threads()));
  const std::string why = forced ? std::string("the kernel that ") + kKernelVariable + " names"
                                 : "the fastest kernel that this processor can run";
  return {.name = name + "_" + work,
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
    format.bytes = KvStorage(format).bytes;
    return format;
  }

  [[nodiscard]] detail::KernelChoice choose(const detail::Problem& problem) const override {
    detail::KernelChoice choice =
        choose_kernel(arithmetic_of(problem.kv) + problem.sparse.suffix, tile_count(problem));
    choice.prepared_bytes = Prepared(problem, nullptr).bytes;
    choice.scratch_bytes = threads_of(choice) * scratch_bytes_per_thread(problem);
    return choice;
  }

  void prepare(const detail::Task& task) const override { prepare_blocks(task); }

  /// Routes that the caller does not want are found tile by tile, in `attend`.
  void route(const detail::Task& task) const override {
    if (task.problem.sparse.routes_only) attend(task);
  }

  void attend(const detail::Task& task) const override {
    run_tiles(task, kernel_of(task.kernel), threads_of(task.kernel));
  }

  void finish(std::span<const detail::Result> parts, const detail::Shape& shape,
              const detail::Result& merged, detail::Queue /*queue*/) const override {
    merge_parts(parts, shape, merged);
  }

  void pool(const detail::Task& task) const override { pool_blocks(task); }

  void order(const detail::Task& task) const override { write_orders(task); }

  [[nodiscard]] detail::KernelChoice choose_backward(
      const detail::Problem& problem) const override {
    detail::KernelChoice choice =
        choose_kernel(std::string("backward") + problem.sparse.suffix, backward_job_count(problem));
    choice.scratch_bytes = backward_bytes(problem, threads_of(choice));
    return choice;
  }

  void backward(const detail::Task& task, const detail::BackwardArgs& args) const override {
    run_backward(task, args, kernel_of(task.kernel), threads_of(task.kernel));
  }

  void norm_rope(const detail::NormRopeArgs& args, detail::Queue /*queue*/) const override {
    norm_rope_tokens(args);
  }

  void norm_rope_backward(const detail::NormRopeBackwardArgs& args,
                          detail::Queue /*queue*/) const override {
    norm_rope_gradients(args);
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

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const NamedKernel& kernel : runnable_kernels()) names.push_back(kernel.name);
  return names;
}

std::string active_kernel() { return runnable_kernels()[forced_kernel().value_or(0)].name; }

}  // namespace fovea::cpu

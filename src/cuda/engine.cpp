// The GPU backend: which stages run, in which order.
#include "core/engine.hpp"

#include <array>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "core/gpu_table.hpp"
#include "core/messages.hpp"
#include "cuda/runtime.hpp"
#include "cuda/sparse.hpp"
#include "cuda/stages.hpp"
#include "fovea/errors.hpp"

namespace fovea::cuda {
namespace {

using detail::fail;
using detail::GpuSupport;
using detail::Products;
using detail::Queue;

cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream.handle); }

bool uses_fp8(const KvFormat& format) {
  return format.quantized && (format.qk == QkFormat::kFp8 || format.pv == PvFormat::kFp8);
}

void attend_prepared(const Family& family, const detail::Problem& problem,
                     const detail::AttendArgs& given, std::uint8_t* visited, Queue queue) {
  cudaStream_t stream = stream_of(queue);
  // One description of the buffer serves writing and reading; this stage only reads.
  PreparedKv kv(problem.kv, const_cast<void*>(given.prepared));
  const Scratch scratch(problem, given.scratch);
  detail::AttendArgs args = given;
  if (args.check_header) {
    check_header(problem.kv, args.prepared, kv.keys, scratch.spans, stream);
    kv.keys.spans = scratch.spans;
  }
  if (problem.kv.quantized) {
    quantize_q(problem, args, kv, scratch, stream);
  } else {
    if (!problem.q_in_place) {
      copy_aligned(given.q, scratch.q, problem.q, stream);
      args.q = scratch.q;
    }
    if (!problem.kv.in_place) {
      args.k = kv.k;
      args.v = kv.v;
    }
  }
  family.attend({.problem = problem,
                 .args = args,
                 .kv = kv,
                 .scratch = scratch,
                 .multiprocessors = gpu(queue.device.index).multiprocessors,
                 .stream = stream,
                 .visited = visited});
}

class GpuEngine final : public detail::Engine {
 public:
  GpuEngine(const Family& family, Products int8, Products fp8)
      : family_(family), int8_(int8), fp8_(fp8) {}

  [[nodiscard]] Backend backend() const override { return family_.backend; }

  [[nodiscard]] bool reads_in_place(const detail::View& view,
                                    const detail::Shape& shape) const override {
    return family_.reads_in_place(view, shape);
  }

  [[nodiscard]] KvFormat complete(KvFormat format) const override {
    if (format.quantized && format.pv == PvFormat::kAuto) {
      format.pv = fp8_ == Products::kNative ? PvFormat::kFp8 : PvFormat::k16Bit;
    }
    if (uses_fp8(format) && fp8_ == Products::kAbsent) {
      fail<NotImplementedError>("quant asks for fp8, which needs a GPU and a build of sm_89 or ",
                                "later; use qk 'int8' with pv '16bit' or 'auto'");
    }
    format.packing = 0;
    format.bytes = PreparedKv(format, nullptr).bytes;
    return format;
  }

  [[nodiscard]] detail::KernelChoice choose(const detail::Problem& problem) const override {
    detail::KernelChoice choice = describe(problem);
    choice.scratch_bytes = Scratch(problem, nullptr).bytes;
    return choice;
  }

  void prepare(const KvFormat& format, const detail::PrepareArgs& args,
               Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    cudaStream_t stream = stream_of(queue);
    const PreparedKv kv(format, args.prepared);
    if (args.write_header) write_header(format, args.prepared, stream);
    if (kv.keys.spans != nullptr) route_keys(kv.keys, static_cast<int>(format.batch), args, stream);
    if (format.quantized) {
      summarize_kv(format, args, kv, stream);
      combine_summaries(format, kv, stream);
      quantize_kv(format, args.k, args.v, kv.keys, kv.quantized, stream);
    } else if (!format.in_place) {
      copy_aligned(args.k, kv.k, shape_of(format), stream);
      copy_aligned(args.v, kv.v, shape_of(format), stream);
    }
  }

  void attend(const detail::Problem& problem, const detail::KernelChoice& /*kernel*/,
              const detail::AttendArgs& args, Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    attend_prepared(family_, problem, args, nullptr, queue);
  }

  [[nodiscard]] detail::KernelChoice choose_sparse(const detail::Problem& problem) const override {
    if (problem.q.head_dim > kMaxSparseHeadDim) {
      throw NotImplementedError("the head size is " + std::to_string(problem.q.head_dim) +
                                ", and sparse attention on a GPU takes at most " +
                                std::to_string(kMaxSparseHeadDim) + "; use sparse=None");
    }
    if (problem.sparse.kind == detail::Sparsity::Kind::kSkip) {
      detail::KernelChoice choice = choose(problem);
      choice.scratch_bytes += problem.kv.bytes;
      return choice;
    }
    const RoutedWorkspace work(problem, nullptr);
    detail::KernelChoice choice = describe(work.slotted);
    choice.scratch_bytes = work.bytes;
    return choice;
  }

  void attend_sparse(const detail::Problem& problem, const detail::KernelChoice& /*kernel*/,
                     const detail::PrepareArgs& keys, const detail::AttendArgs& args,
                     const detail::SparseArgs& sparse, Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    if (problem.sparse.kind == detail::Sparsity::Kind::kSkip) {
      return attend_skipping(problem, keys, args, sparse.routes, queue);
    }
    attend_routed(problem, {.keys = keys,
                            .args = args,
                            .sparse = sparse,
                            .family = family_,
                            .multiprocessors = gpu(queue.device.index).multiprocessors,
                            .stream = stream_of(queue)});
  }

  void finish(std::span<const detail::Result> parts, const detail::Shape& shape,
              const detail::Result& merged, Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    merge(parts, shape, merged, stream_of(queue));
  }

  bool read(void* host, const void* source, std::size_t bytes, Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    cudaStream_t stream = stream_of(queue);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream, &capture), "asking whether a graph is being captured");
    if (capture != cudaStreamCaptureStatusNone) return false;
    check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, stream), "reading back");
    check(cudaStreamSynchronize(stream), "waiting for the stream");
    return true;
  }

 private:
  [[nodiscard]] detail::KernelChoice describe(const detail::Problem& problem) const {
    detail::KernelChoice choice = cuda::describe(family_.backend, problem);
    const KvFormat& kv = problem.kv;
    if ((uses_fp8(kv) && fp8_ == Products::kEmulated) ||
        (kv.quantized && kv.qk == QkFormat::kInt8 && int8_ == Products::kEmulated)) {
      choice.reason += " This GPU emulates the recipe's products, so exact may be faster.";
    }
    return choice;
  }

  /// Skip-softmax is a dense call with another loop. Its routes come from running that loop, with
  /// the keys for values and no result.
  void attend_skipping(const detail::Problem& problem, detail::PrepareArgs keys,
                       detail::AttendArgs args, std::uint8_t* visited, Queue queue) const {
    if (problem.sparse.routes_only) {
      const detail::Shape& q = problem.q;
      const std::int64_t blocks = q.batch * q.heads * problem.sparse.blocks(q.tokens) *
                                  problem.sparse.blocks(problem.kv.tokens);
      check(cudaMemsetAsync(visited, 0, blocks, stream_of(queue)), "clearing the routes");
      keys.v = keys.k;
    }
    keys.prepared = args.scratch;
    args.prepared = keys.prepared;
    args.scratch = static_cast<std::byte*>(keys.prepared) + problem.kv.bytes;
    args.k = keys.k;
    args.v = keys.v;
    prepare(problem.kv, keys, queue);
    attend_prepared(family_, problem, args, visited, queue);
    if (problem.sparse.routes_only) {
      clear_unseen(problem, PreparedKv(problem.kv, keys.prepared).keys, visited, stream_of(queue));
    }
  }

  Family family_;
  Products int8_, fp8_;
};

detail::GpuBuild build() {
  static const std::vector<int> binaries{FOVEA_BINARIES};
  static const std::array portable{FOVEA_PORTABLE};
  return {.binaries = binaries, .portable = portable};
}

/// FOVEA_POSE_AS=8.6 plans as for that GPU, in a build made for it. The code that runs is still
/// what this GPU has.
GpuSupport posed(const GpuSupport& real) {
  const char* text = std::getenv("FOVEA_POSE_AS");
  if (text == nullptr || *text == 0) return real;
  const std::array capability{static_cast<int>(std::lround(10 * std::strtod(text, nullptr)))};
  auto support = detail::gpu_support(capability[0], {.binaries = capability, .portable = {}});
  if (!support) fail("FOVEA_POSE_AS is '", text, "'; expected a compute capability, such as 8.6");
  if (real.backend == Backend::kSm80) support->backend = Backend::kSm80;
  if (real.fp8 == Products::kAbsent) support->fp8 = Products::kAbsent;
  return *support;
}

const detail::Engine& sm80_engine(const GpuSupport& support) {
  constexpr int kKinds = 3;
  static const std::vector<GpuEngine> engines = [] {
    std::vector<GpuEngine> all;
    all.reserve(std::size_t{kKinds} * kKinds);
    for (int i = 0; i < kKinds * kKinds; ++i) {
      all.emplace_back(sm80::family(), static_cast<Products>(i / kKinds),
                       static_cast<Products>(i % kKinds));
    }
    return all;
  }();
  return engines[static_cast<int>(support.int8) * kKinds + static_cast<int>(support.fp8)];
}

}  // namespace

const detail::Engine& engine(Device device, Backend backend) {
  const Gpu& found = gpu(device.index);
  const int capability = found.major * 10 + found.minor;
  const auto name = [&] { return detail::concat(device, " (", found.name.c_str(), ")"); };
  const auto real = detail::gpu_support(capability, build());
  if (!real) throw NotImplementedError(detail::missing_gpu_message(name(), capability, build()));
  const GpuSupport support = posed(*real);
  if ((backend == Backend::kAuto ? support.backend : backend) == Backend::kSm80) {
    return sm80_engine(support);
  }
#if FOVEA_SM90
  static const GpuEngine hopper(sm90::family(), Products::kNative, Products::kNative);
  if (support.backend == Backend::kSm90) return hopper;
#endif
  fail<NotImplementedError>(
      "backend sm90 needs a Hopper GPU and a build for sm_90a, so it does not ", "run on ",
      name().c_str(), "; use auto or sm80");
}

std::string toolkit_version() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

std::vector<std::string> built_architectures() { return detail::architecture_names(build()); }

}  // namespace fovea::cuda

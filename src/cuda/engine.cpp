// The GPU backend: which stages run, in which order.
#include "core/engine.hpp"

#include <array>
#include <cmath>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "core/check/messages.hpp"
#include "core/plan/gpu_table.hpp"
#include "cuda/backward/backward.hpp"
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
using detail::Task;
using Walk = detail::Sparsity::Walk;

cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream.handle); }

bool uses_fp8(const KvFormat& format) {
  return format.quantized && (format.qk == QkFormat::kFp8 || format.pv == PvFormat::kFp8);
}

/// The division of a call's only launch, or else of its tail.
Division last_launch(const detail::Problem& problem, const Family& family, int splits,
                     int multiprocessors) {
  Division whole = family.divide(problem);
  whole.splits = splits;
  if (!family.takes_tails) return whole;
  return choose_tail(problem, whole, multiprocessors * family.residents).value_or(whole);
}

/// Merges the splits' results into the caller's, which also rounds them to its type.
void merge_splits(const detail::Problem& problem, const Division& division, detail::Result part,
                  const detail::Result& merged, cudaStream_t stream) {
  const detail::Shape shape = with_tokens(stored_queries(problem), division.rows(problem));
  std::vector<detail::Result> parts;
  parts.reserve(division.splits);
  for (int split = 0; split < division.splits; ++split) {
    parts.push_back(part);
    part.out.data = static_cast<float*>(part.out.data) + part.out.offset(0, shape.tokens, 0);
    part.lse.data += shape.tokens;
  }
  merge(parts, shape, merged, stream);
}

/// The next two are the stages of a call that has no routes to follow: dense, or with votes.
void prepare_in_order(const KvFormat& format, const detail::PrepareArgs& args,
                      cudaStream_t stream) {
  const PreparedKv kv(format, args.sequences, args.prepared);
  if (args.write_header) write_header(format, args.prepared, stream);
  if (kv.keys.spans != nullptr) route_keys(kv.keys, static_cast<int>(format.batch), args, stream);
  if (kv.shelf.exists()) shelve_keys(kv.shelf, kv.keys.spans, stream);
  if (format.quantized) {
    summarize_kv(format, args, kv, stream);
    quantize_kv(format, args, kv.keys, kv.quantized, kv.shelf, stream);
  } else if (!format.in_place) {
    copy_aligned(args.k, kv.k, kv.shape, stream, args.k_map, kv.shelf, kv.keys.spans);
    copy_aligned(args.v, kv.v, kv.shape, stream, args.v_map, kv.shelf, kv.keys.spans);
  }
}

void attend_in_order(const Task& task, const Family& family, int multiprocessors,
                     cudaStream_t stream) {
  const detail::Problem& problem = task.problem;
  const detail::AttendArgs& given = task.args;
  const Division division = last_launch(problem, family, task.kernel.token, multiprocessors);
  // One description of the buffer serves writing and reading; this stage only reads.
  PreparedKv kv(problem.kv, problem.sequences, const_cast<void*>(given.prepared));
  const Scratch scratch(problem, given.scratch, division);
  const bool merges = scratch.partial.out.data != nullptr;
  detail::AttendArgs args = given;
  if (merges) args.result = scratch.partial;
  if (args.check_header) {
    check_header(problem.kv, args.prepared, kv.keys, scratch.spans, stream);
    kv.keys.spans = scratch.spans;
  }
  if (problem.sequences.ragged()) route_requests(problem, args, division, scratch.requests, stream);
  if (problem.dense_mask) classify_mask(problem, args.dense_mask, scratch.mask, stream);
  if (problem.kv.quantized) {
    quantize_q(problem, args, kv, scratch, stream);
  } else {
    if (!problem.q_in_place) {
      copy_aligned(given.q, scratch.q, stored_queries(problem), stream);
      args.q = scratch.q;
    }
    if (!problem.kv.in_place) {
      args.k = kv.k;
      args.v = kv.v;
      args.k_map = args.v_map = {.offsets = {kv.shelf.firsts, 1}};
    }
  }
  const auto launch = [&](const Division& part, const detail::Result& result) {
    args.result = result;
    family.attend({.problem = problem,
                   .args = args,
                   .kv = kv,
                   .scratch = scratch,
                   .division = part,
                   .multiprocessors = multiprocessors,
                   .stream = stream,
                   .visited = task.sparse.routes});
  };
  if (division.rows_after > 0) launch(ahead_of(problem, division), given.result);
  if (division.tiles(problem) > 0) launch(division, merges ? scratch.partial : given.result);
  if (merges) merge_splits(problem, division, scratch.partial, given.result, stream);
}

class GpuEngine final : public detail::Engine {
 public:
  GpuEngine(const Family& family, Products int8, Products fp8, int multiprocessors)
      : family_(family), int8_(int8), fp8_(fp8), multiprocessors_(multiprocessors) {}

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
    format.bytes = PreparedKv(format, {}, nullptr).bytes;
    return format;
  }

  [[nodiscard]] detail::KernelChoice choose(const detail::Problem& problem) const override {
    family_.require(problem);
    if (problem.sparse.walk == Walk::kRouted) {
      const RoutedWorkspace work = routed::loop_workspace(problem, family_, nullptr, nullptr);
      detail::KernelChoice choice = describe(work.slotted);
      choice.prepared_bytes = work.kv.bytes;
      choice.scratch_bytes = work.scratch_bytes;
      return choice;
    }
    detail::KernelChoice choice = describe(problem);
    choice.token =
        choose_splits(problem, family_.divide(problem), multiprocessors_ * family_.residents);
    const Division division = last_launch(problem, family_, choice.token, multiprocessors_);
    if (division.splits > 1) {
      choice.reason += " The keys are split " + std::to_string(division.splits) + " ways";
      choice.reason += division.rows_after > 0 ? " for the first queries." : ".";
    }
    choice.prepared_bytes = PreparedKv(problem.kv, problem.sequences, nullptr).bytes;
    choice.scratch_bytes = Scratch(problem, nullptr, division).bytes;
    return choice;
  }

  void prepare(const Task& task) const override {
    const DeviceScope scope(task.queue.device.index);
    cudaStream_t stream = stream_of(task.queue);
    if (task.problem.sparse.walk == Walk::kRouted) return routed::prepare(task, stream);
    prepare_in_order(task.problem.kv, task.keys, stream);
  }

  void route(const Task& task) const override {
    const DeviceScope scope(task.queue.device.index);
    cudaStream_t stream = stream_of(task.queue);
    if (task.problem.sparse.walk == Walk::kRouted) return routed::route(task, stream);
    if (task.sparse.routes != nullptr) record_votes(task, stream);
  }

  void attend(const Task& task) const override {
    const DeviceScope scope(task.queue.device.index);
    const bool has_routes = task.problem.sparse.walk == Walk::kRouted;
    (has_routes ? routed::attend : attend_in_order)(task, family_, multiprocessors_,
                                                    stream_of(task.queue));
  }

  void finish(std::span<const detail::Result> parts, const detail::Shape& shape,
              const detail::Result& merged, Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    merge(parts, shape, merged, stream_of(queue));
  }

  void pool(const Task& task) const override {
    const DeviceScope scope(task.queue.device.index);
    routed::pool(task, stream_of(task.queue));
  }

  void order(const Task& task) const override {
    const DeviceScope scope(task.queue.device.index);
    routed::order(task, stream_of(task.queue));
  }

  [[nodiscard]] detail::KernelChoice choose_backward(
      const detail::Problem& problem) const override {
    return backward::choose(problem, family_, multiprocessors_);
  }

  void backward(const Task& task, const detail::BackwardArgs& args) const override {
    const DeviceScope scope(task.queue.device.index);
    backward::run(task, args, family_, multiprocessors_, stream_of(task.queue));
  }

  void norm_rope(const detail::NormRopeArgs& args, Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    cuda::norm_rope(args, stream_of(queue));
  }

  void norm_rope_backward(const detail::NormRopeBackwardArgs& args, Queue queue) const override {
    const DeviceScope scope(queue.device.index);
    cuda::norm_rope_backward(args, gpu(queue.device.index).multiprocessors, stream_of(queue));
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
    detail::KernelChoice choice = family_.describe(problem);
    const KvFormat& kv = problem.kv;
    if ((uses_fp8(kv) && fp8_ == Products::kEmulated) ||
        (kv.quantized && kv.qk == QkFormat::kInt8 && int8_ == Products::kEmulated)) {
      choice.reason += " This GPU emulates the recipe's products, so exact may be faster.";
    }
    return choice;
  }

  /// The routes of a voted walk come from running it, with the keys for values and no result.
  void record_votes(const Task& task, cudaStream_t stream) const {
    const detail::Problem& problem = task.problem;
    const detail::Shape& q = problem.q;
    const std::int64_t blocks = q.batch * q.heads * problem.sparse.query_blocks(q.tokens) *
                                problem.sparse.key_blocks(problem.kv.tokens);
    check(cudaMemsetAsync(task.sparse.routes, 0, blocks, stream), "clearing the routes");
    attend_in_order(task, family_, multiprocessors_, stream);
    const Keys keys = PreparedKv(problem.kv, problem.sequences, task.keys.prepared).keys;
    clear_unseen(problem, keys, task.sparse.routes, stream);
  }

  Family family_;
  Products int8_, fp8_;
  int multiprocessors_;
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
  if (support->backend == Backend::kSm90) support->backend = real.backend;
  if (real.fp8 == Products::kAbsent) support->fp8 = Products::kAbsent;
  return *support;
}

/// Plans point to their engine, so each lives as long as the program.
const detail::Engine& engine_of(const Family& family, const GpuSupport& support, const Gpu& found) {
  static std::mutex mutex;
  static std::map<std::tuple<Backend, Products, Products, int>, GpuEngine> engines;
  const std::scoped_lock lock(mutex);
  return engines
      .try_emplace({family.backend, support.int8, support.fp8, found.multiprocessors}, family,
                   support.int8, support.fp8, found.multiprocessors)
      .first->second;
}

}  // namespace

const detail::Engine& engine(Device device, Backend backend) {
  const Gpu& found = gpu(device.index);
  const int capability = found.major * 10 + found.minor;
  const auto name = [&] { return detail::concat(device, " (", found.name.c_str(), ")"); };
  const auto real = detail::gpu_support(capability, build());
  if (!real) throw NotImplementedError(detail::missing_gpu_message(name(), capability, build()));
  const GpuSupport support = posed(*real);
  if (backend == Backend::kAuto) backend = support.backend;
  if (backend != Backend::kSm90) {
    return engine_of(sm80::family(backend == Backend::kSm86), support, found);
  }
#if FOVEA_SM90
  if (support.backend == Backend::kSm90) {
    return engine_of(sm90::family(), {Backend::kSm90, Products::kNative, Products::kNative}, found);
  }
#endif
  fail<NotImplementedError>(
      "backend sm90 needs a Hopper GPU and a build for sm_90a, so it does not ", "run on ",
      name().c_str(), "; use auto, sm80 or sm86");
}

std::string toolkit_version() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

std::vector<std::string> built_architectures() { return detail::architecture_names(build()); }

}  // namespace fovea::cuda

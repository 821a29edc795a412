// The GPU backend: which stages run, in which order.
#include "core/engine.hpp"

#include "cuda/runtime.hpp"
#include "cuda/sm90/attend.hpp"
#include "cuda/sparse.hpp"
#include "cuda/stages.hpp"
#include "fovea/errors.hpp"

namespace fovea::cuda {
namespace {

using detail::Queue;

cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream.handle); }

void attend_prepared(const detail::Problem& problem, const detail::AttendArgs& given,
                     std::uint8_t* visited, Queue queue) {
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
  sm90::attend({.problem = problem,
                .args = args,
                .kv = kv,
                .scratch = scratch,
                .multiprocessors = gpu(queue.device.index).multiprocessors,
                .stream = stream,
                .visited = visited});
}

class HopperEngine final : public detail::Engine {
 public:
  [[nodiscard]] Backend backend() const override { return Backend::kSm90; }

  [[nodiscard]] bool reads_in_place(const detail::View& view,
                                    const detail::Shape& shape) const override {
    return sm90::tma_can_read(view, shape);
  }

  [[nodiscard]] KvFormat complete(KvFormat format) const override {
    if (format.quantized && format.pv == PvFormat::kAuto) format.pv = PvFormat::kFp8;
    format.packing = 0;
    format.bytes = PreparedKv(format, nullptr).bytes;
    return format;
  }

  [[nodiscard]] detail::KernelChoice choose(const detail::Problem& problem) const override {
    detail::KernelChoice choice = sm90::describe(problem);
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
    attend_prepared(problem, args, nullptr, queue);
  }

  [[nodiscard]] detail::KernelChoice choose_sparse(const detail::Problem& problem) const override {
    if (problem.q.head_dim > kMaxSparseHeadDim) {
      throw NotImplementedError("the head size is " + std::to_string(problem.q.head_dim) +
                                ", and sparse attention on the sm90 backend takes at most " +
                                std::to_string(kMaxSparseHeadDim) + "; use sparse=None");
    }
    if (problem.sparse.kind == detail::Sparsity::Kind::kSkip) {
      detail::KernelChoice choice = choose(problem);
      choice.scratch_bytes += problem.kv.bytes;
      return choice;
    }
    const RoutedWorkspace work(problem, nullptr);
    detail::KernelChoice choice = sm90::describe(work.slotted);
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
    attend_prepared(problem, args, visited, queue);
    if (problem.sparse.routes_only) {
      clear_unseen(problem, PreparedKv(problem.kv, keys.prepared).keys, visited, stream_of(queue));
    }
  }
};

}  // namespace

const detail::Engine& engine(Device device, Backend /*backend*/) {
  static const HopperEngine hopper;
  const Gpu& found = gpu(device.index);
  if (found.major != 9 || found.minor != 0) {
    throw NotImplementedError("cuda:" + std::to_string(device.index) + " (" + found.name + ", sm_" +
                              std::to_string(found.major * 10 + found.minor) +
                              ") has no kernel in this build of fovea, whose architectures are: "
                              "sm_90a. Use a Hopper GPU, or CPU tensors");
  }
  return hopper;
}

std::string toolkit_version() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

std::vector<std::string> built_architectures() { return {"sm_90a"}; }

}  // namespace fovea::cuda

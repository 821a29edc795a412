// The seam between the core, which checks and plans, and the backends, which compute.
// An engine gets only checked arguments, and is never run when the output is empty; Sk may be 0.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/backward.hpp"
#include "core/numerics.hpp"
#include "core/sequences.hpp"
#include "core/sparse/sparsity.hpp"
#include "core/views.hpp"
#include "fovea/errors.hpp"
#include "fovea/kv_format.hpp"

namespace fovea::detail {

constexpr std::int64_t kMaxHeadDim = 512;
constexpr std::int64_t kMaxQuantizedHeadDim = 256;
/// With these limits a token, or a block of any batch entry and head, has a 32-bit index.
constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;
constexpr std::int64_t kMaxBlocks = std::int64_t{1} << 29;

/// Hands out the aligned parts of a buffer, as offsets, and adds up its size.
class Arena {
 public:
  explicit Arena(std::size_t reserved = 0) { take(reserved); }

  std::size_t take(std::size_t bytes) {
    constexpr std::size_t kCacheLine = 128;
    const std::size_t offset = size_;
    size_ += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
    return offset;
  }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::size_t size_ = 0;
};

/// Where work runs.
struct Queue {
  Device device;
  Stream stream;
};

/// The axes of a mask, other than the keys, that it is not broadcast along.
struct MaskAxes {
  bool batch = false, heads = false, queries = false;
};

/// Everything about an attend stage but its addresses.
struct Problem {
  KvFormat kv;
  Shape q;
  float scale = 1;
  bool causal = false;
  /// There is a mask that was not folded into the prepared keys.
  bool dense_mask = false;
  MaskAxes mask_axes{};
  /// `Engine::reads_in_place` holds for Q.
  bool q_in_place = false;
  Sparsity sparse{};
  /// A side that hides no key is unlimited, so a limit is below the tokens of Q or of K. With
  /// `causal` the right side is unlimited.
  Window window{};
  /// If not 0, a scaled score s becomes softcap * tanh(s / softcap) before any mask is added.
  float softcap = 0;
  Sequences sequences{};
  /// Multiplies the output, and not the LSE.
  float out_scale = 1;
  /// The output is E4M3, which saturates.
  bool fp8_output = false;
  /// A backward pass must sum in a fixed order.
  bool deterministic = false;
  /// See `Options::shares_gpu`.
  bool shares_gpu = false;
};

constexpr bool is_sparse(const Problem& problem) {
  return problem.sparse.walk != Sparsity::Walk::kRange;
}

/// Whether a score is more than a scaled product plus its key's bias.
constexpr bool modifies_scores(const Problem& problem) {
  return problem.dense_mask || problem.softcap != 0;
}

/// The backend whose prepared buffers this one has. sm86 and sm80 differ only in their loops.
FOVEA_HOST_DEVICE constexpr Backend buffers_of(Backend backend) {
  return backend == Backend::kSm86 ? Backend::kSm80 : backend;
}

constexpr Shape shape_of(const KvFormat& format) {
  return {format.batch, format.tokens, format.heads, format.head_dim};
}

/// The shapes of Q and K as they lie in memory. A packed row has a result even outside a request.
constexpr Shape stored_queries(const Problem& problem) {
  if (!problem.sequences.ragged()) return problem.q;
  return {1, problem.sequences.query_tokens, problem.q.heads, problem.q.head_dim};
}
constexpr Shape stored_keys(const Problem& problem) {
  return problem.sequences.ragged() ? problem.sequences.pool : shape_of(problem.kv);
}

/// The most runs of `run` keys that packed requests fill, if each request starts a run.
constexpr std::int64_t key_runs(const KvFormat& format, const Sequences& sequences,
                                std::int64_t run) {
  return std::min(format.batch * ceil_div(format.tokens, run),
                  (sequences.key_tokens + format.batch * (run - 1)) / run);
}

struct KernelChoice {
  std::string name;
  std::string reason;
  /// What `prepare` writes. It is the format's size, unless the call is sparse or packed.
  std::size_t prepared_bytes = 0;
  /// What the later stages need besides.
  std::size_t scratch_bytes = 0;
  /// For the engine's own use: a row of its kernel table, or its thread count.
  int token = 0;
};

/// Q, K and V have the format's type, or are E4M3, which widens to that without rounding.
struct PrepareArgs {
  View k, v;
  KeyMap k_map{}, v_map{};
  /// As in `Problem`.
  Sequences sequences{};
  /// Present when the format has a key mask; only its batch and key strides count.
  MaskView key_mask{};
  LengthsView lengths{};
  void* prepared = nullptr;
  /// Write the format into the buffer's first bytes. They are reserved either way.
  bool write_header = false;
};

struct AttendArgs {
  View q;
  /// Read only when the format is `in_place`.
  View k, v;
  KeyMap k_map{}, v_map{};
  /// Present for packed requests. Rows outside them become zeros with an LSE of -inf. Unless the
  /// offsets ascend within Q, every row becomes NaN; so do those of a request that is too long.
  OffsetsView q_offsets{};
  MaskView dense_mask;
  SinksView sinks{};
  /// If not null, numbers on the device that multiply `Problem::scale` and `Problem::out_scale`.
  const float* score_factor = nullptr;
  const float* out_factor = nullptr;
  const void* prepared = nullptr;
  /// Compare the buffer's header with `Problem::kv`, and give NaN rows if they differ.
  bool check_header = false;
  void* scratch = nullptr;
  Result result;
};

/// A call, or one pass of it, as an engine gets it. Every stage of the call gets the same task.
struct Task {
  const Problem& problem;
  const KernelChoice& kernel;
  PrepareArgs keys;
  AttendArgs args;
  SparseArgs sparse;
  Queue queue;
};

struct NormRopeArgs {
  Shape shape;
  View x, out;
  /// Each may be absent, with null `data`. The tables have `angles` channels.
  View weight{}, cos{}, sin{};
  /// A head's first `2 * angles` channels are turned. Without tables it is half the head size.
  int angles = 0;
  float eps = 0;
  bool across_heads = false;
  bool split_pairs = false;
};

struct NormRopeBackwardArgs {
  /// Its `out` receives the gradient of x. Without a weight, `x` is absent.
  NormRopeArgs forward;
  View out_grad;
  /// An engine deals the tokens into at most this many parts. It is 0 only if x is empty.
  int most_parts = 0;
  /// Both or neither: the weight's gradient, as one row of channels, and contiguous fp32 scratch
  /// of [1, most_parts, H, D] for each part's share of it.
  View weight_grad{}, shares{};
};

/// The rows and columns of the matrix of shares whose column sums are the weight's gradient.
constexpr std::pair<std::int64_t, std::int64_t> shares_to_sum(const NormRopeArgs& args, int parts) {
  const Shape& shape = args.shape;
  if (args.across_heads) return {parts, shape.heads * shape.head_dim};
  return {parts * shape.heads, shape.head_dim};
}

class Engine {
 public:
  virtual ~Engine() = default;

  [[nodiscard]] virtual Backend backend() const = 0;
  /// Whether the exact kernel can read this tensor where it lies.
  [[nodiscard]] virtual bool reads_in_place(const View& view, const Shape& shape) const = 0;
  /// Resolves `pv` and sets `packing` and `bytes`, or throws NotImplementedError or TypeError.
  /// A completed format comes back unchanged if this engine can read it.
  [[nodiscard]] virtual KvFormat complete(KvFormat format) const = 0;
  [[nodiscard]] virtual KernelChoice choose(const Problem& problem) const = 0;

  /// Puts the keys and values in the order and the form that the loop reads, and takes the means
  /// that `Problem::sparse` needs. Called by itself, its problem has only a format.
  virtual void prepare(const Task& task) const = 0;
  /// Finds the key blocks of each query block of a sparse call, and writes `SparseArgs::routes` if
  /// they are wanted. If they are not, an engine may leave the work to `attend`.
  virtual void route(const Task& task) const = 0;
  virtual void attend(const Task& task) const = 0;
  /// A part whose LSE is -inf adds nothing, whatever its output holds. No parts give zeros.
  virtual void finish(std::span<const Result> parts, const Shape& shape, const Result& merged,
                      Queue queue) const = 0;
  /// Writes `SparseArgs::means` and `counts` for K, with the arithmetic of `prepare`.
  virtual void pool(const Task& task) const = 0;
  /// Writes `SparseArgs::query_order` and `key_order`. Only an order by content has a workspace.
  virtual void order(const Task& task) const = 0;
  /// For a problem that is not quantized, and has queries and keys. `scratch_bytes` is the whole
  /// workspace. Throws NotImplementedError if this engine has no kernel for it.
  [[nodiscard]] virtual KernelChoice choose_backward(const Problem& problem) const = 0;
  /// The task has no prepared buffer, pattern or result.
  virtual void backward(const Task& task, const BackwardArgs& args) const = 0;
  virtual void norm_rope(const NormRopeArgs& args, Queue queue) const = 0;
  virtual void norm_rope_backward(const NormRopeBackwardArgs& args, Queue queue) const = 0;
  /// Waits for the queue and copies device memory to the host, for FOVEA_CHECK. Returns false,
  /// and copies nothing, while the stream is being captured into a graph.
  virtual bool read(void* host, const void* source, std::size_t bytes, Queue queue) const = 0;
};

}  // namespace fovea::detail

namespace fovea::cpu {

const detail::Engine& engine();
/// The kernels that this processor can run, fastest first, and the one in use.
std::vector<std::string> available_kernels();
std::string active_kernel();

}  // namespace fovea::cpu

namespace fovea::cuda {

/// The engine for a GPU. Throws NotImplementedError, naming the GPU and the architectures of this
/// build, if it has none or `backend` does not run there.
const detail::Engine& engine(Device device, Backend backend);
/// Both are empty in a CPU-only build.
std::string toolkit_version();
std::vector<std::string> built_architectures();

}  // namespace fovea::cuda

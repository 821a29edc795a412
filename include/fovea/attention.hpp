// Attention as one call, or as its stages: plan, prepare, attend, finish.
//
// Planning runs on the host and checks everything. The other functions queue work on the caller's
// stream: they never allocate device memory, synchronise or change their inputs, and equal inputs
// give equal bits. Bad data that only the device can see (a length, an offset or a page number out
// of range, a malformed BSR row, a prepared buffer of another format) turns the rows that it
// affects into NaN; with FOVEA_CHECK=1 in the environment the call synchronises and throws
// ValueError instead.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "fovea/kv_format.hpp"
#include "fovea/options.hpp"
#include "fovea/requests.hpp"
#include "fovea/tensor.hpp"

namespace fovea {

struct Inputs {
  /// In `Options::layout`, with any strides; bf16 or fp16, and fp32 on the CPU. K and V may have
  /// another length than Q, and fewer heads.
  Tensor q{}, k{}, v{};
  /// Boolean (true keeps) or additive (bf16, fp16, fp32), broadcastable to [B,H,Sq,Sk].
  std::optional<Tensor> mask{};
  /// int32 [B]: how many leading keys count. What lies past them never affects the result.
  std::optional<Tensor> kv_lengths{};
  /// VSA's gates, like Q in shape and type. The output is `gate * coarse + fine_gate * fine`; an
  /// absent `gate` counts as 0, and an absent `fine_gate` as 1.
  std::optional<Tensor> gate{}, fine_gate{};
  /// For `BlockSparse`.
  std::optional<BlockPattern> pattern{};
  /// fp32 [H]: for each head one more score, in natural-log units, whose value is zero. It is
  /// neither scaled nor capped, and it counts in the LSE.
  std::optional<Tensor> sinks{};
  /// Packed requests of different lengths, which change the shapes above. Only `attention` takes
  /// them, with no mask and no sparse mode but `SkipSoftmax`.
  std::optional<Requests> requests{};
};

struct Outputs {
  /// Shaped like Q, in its type or in fp32. A row with no keys gives zeros.
  Tensor out{};
  /// fp32 [B,H,Sq], the natural log of each row's softmax denominator; -inf for a row with no keys.
  std::optional<Tensor> lse{};
  /// For `backward`, if the call has routes: contiguous int32 of `route_bits_shape`. Bit r of word
  /// w says that a block of 64 queries visited the 64 keys from slot 64 * (32w + r).
  std::optional<Tensor> routes{};
  /// For `backward`, if the call has gates: the fine term before them, like Q in shape and type.
  /// With it, `lse` is allowed beside gates, and is the fine term's.
  std::optional<Tensor> ungated{};
};

namespace detail {
struct PlanData;
}

/// The checked description of a call, and the kernel chosen for it. It holds no addresses, and
/// serves any tensors of the same shapes, strides, types, alignment and device.
class Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::PlanData> data) : data_(std::move(data)) {}

  [[nodiscard]] Backend backend() const;
  [[nodiscard]] std::string kernel() const;
  /// Why this kernel, in a sentence or two.
  [[nodiscard]] std::string reason() const;
  [[nodiscard]] std::size_t workspace_bytes() const;
  [[nodiscard]] const detail::PlanData& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::PlanData> data_;
};

/// Plans `attention`.
Plan plan(const Inputs& inputs, const Options& options = {});

/// Runs every stage.
void attention(const Plan& plan, const Inputs& inputs, const Outputs& outputs, Buffer workspace,
               Stream stream = {});

/// Plans `route` and `order`. It needs `options.sparse`, takes no window, and ignores `inputs.v`,
/// the gates and the summaries.
Plan plan_route(const Inputs& inputs, const Options& options);

/// [B,H,Nq,Nk]: the shape of a sparse plan's routes.
std::array<std::int64_t, 4> route_shape(const Plan& plan);

/// [B,H,Nq,ceil(Nk/32)], in blocks of 64 whatever the method's: the shape of `Outputs::routes`.
std::array<std::int64_t, 4> route_bits_shape(const Plan& plan);

/// Fills the contiguous boolean `routes` with the blocks that `attention` computes exactly for
/// these inputs and options. Blocks are counted in the mode's own token order.
void route(const Plan& plan, const Inputs& inputs, const Tensor& routes, Buffer workspace,
           Stream stream = {});

/// The token in each slot of a sparse mode's order, or -1 where a tile is not full. Block n of the
/// routes is the `size` slots from `n * size`, where `size` is that of the mode's blocks or tiles.
struct Orders {
  /// Contiguous int32: [B,H,slots] and [B,Hkv,slots].
  Tensor queries{}, keys{};
};

/// The shapes of a sparse plan's orders: the queries', then the keys'.
std::array<std::array<std::int64_t, 3>, 2> order_shapes(const Plan& plan);

/// Fills `orders` as `attention` and `route` order these inputs. It takes a plan from `plan_route`.
/// If Q or K is empty, `Clustered` leaves the other in the caller's order.
void order(const Plan& plan, const Inputs& inputs, const Orders& orders, Buffer workspace,
           Stream stream = {});

/// Plans `prepare`. It ignores Q, the sinks, the scale, `causal`, the window and the softcap, and
/// takes only a mask that broadcasts from [B,1,1,Sk].
KvFormat plan_prepare(const Inputs& inputs, const Options& options = {});

/// Writes K and V, with their mask and lengths, into `format.bytes` bytes of `prepared`, in the
/// form that the kernel reads. It ignores `inputs.q`.
void prepare(const KvFormat& format, const Inputs& inputs, Layout layout, Buffer prepared,
             Stream stream = {});

/// Plans `attend`. It reads Q, the mask and the sinks, and takes the recipe from `format`. 8-bit
/// keys with an additive mask take no other mask, window or `causal`; smoothed keys no softcap.
Plan plan_attend(const KvFormat& format, const Inputs& inputs, const Options& options = {});

/// Attends from `inputs.q` to prepared keys and values. An fp32 `outputs.out` with its LSE is a
/// partial result for `finish`.
void attend(const Plan& plan, const Inputs& inputs, Buffer prepared, const Outputs& outputs,
            Buffer workspace, Stream stream = {});

constexpr std::size_t kMaxParts = 256;

/// Merges 1 to `kMaxParts` results over disjoint key sets, each with its LSE, into the result over
/// their union. Parts and output may each be bf16, fp16 or fp32.
void finish(std::span<const Outputs> parts, const Outputs& outputs, Layout layout = Layout::kNHD,
            Stream stream = {});

}  // namespace fovea

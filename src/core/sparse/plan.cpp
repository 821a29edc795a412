#include "core/sparse/plan.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>

#include "core/check/messages.hpp"
#include "core/check/tensors.hpp"
#include "core/plan/modifiers.hpp"
#include "core/sparse/pattern.hpp"

namespace fovea::detail {
namespace {

template <class Mode>
bool uses(const Options& options) {
  return options.sparse && std::holds_alternative<Mode>(*options.sparse);
}

/// Has one call operator for each mode.
class Planner {
 public:
  Planner(const Problem& problem, const Inputs& inputs, const Options& options)
      : problem_(problem), inputs_(inputs), options_(options) {}

  Sparsity operator()(const Vsa& vsa) const {
    check_no_modifiers("Vsa");
    check_self_attention("Vsa", "its queries and keys lie on one grid");
    check_poolable("Vsa");
    if (problem_.kv.key_mask != KeyMask::kNone || problem_.kv.has_lengths) {
      fail<NotImplementedError>(problem_.kv.has_lengths ? "kv_lengths" : "mask",
                                " is given but Vsa takes no key padding; cut the padding off, or ",
                                "use Sol or BlockSparse");
    }
    const Ordering order = ordering(Ordering::Kind::kTiles, "Vsa", {});
    const std::int64_t tiles = order.tiles();
    if (tiles > kMaxSparseBlocks) {
      fail("grid is ", options_.grid.value_or(Grid{}), ", which has ", tiles,
           " tiles of 4x4x4; the limit is ", kMaxSparseBlocks);
    }
    Shape padded = problem_.q;
    padded.tokens = tiles * kBlock;
    check_limits({"q, padded to whole tiles,"}, padded);
    check_gate({"gate"}, inputs_.gate);
    check_gate({"fine_gate"}, inputs_.fine_gate);
    // No epsilon: checkpoints were trained with 217 of 1440 tiles at sparsity 0.85, not 216.
    const double kept = std::ceil((1 - vsa.sparsity) * static_cast<double>(tiles));
    return {.kind = Sparsity::Kind::kVsa,
            .order = order,
            .kept_tiles = std::max(static_cast<int>(kept), 1),
            .coarse = inputs_.gate.has_value()};
  }

  Sparsity operator()(const Sol& sol) const {
    check_no_modifiers("Sol");
    check_self_attention("Sol", "it keeps each block's neighbours in the same sequence exact");
    check_poolable("Sol");
    if (problem_.kv.key_mask == KeyMask::kAdditive) {
      fail<NotImplementedError>("mask is additive but Sol cannot weigh the keys of a block's ",
                                "mean; a boolean mask or kv_lengths works");
    }
    TokenRange sink = sol.sink.value_or(TokenRange{});
    if (sink.stop > problem_.kv.tokens) {
      fail("sink is ", sink, " but k has ", problem_.kv.tokens, " tokens; it must lie within them");
    }
    if (sink.start == sink.stop) sink = {};
    Ordering order;
    if (sol.token_order == TokenOrder::kMorton) {
      order = ordering(Ordering::Kind::kMorton, "token_order morton", sink);
    } else if (sol.token_order == TokenOrder::kHilbert) {
      order = ordering(Ordering::Kind::kHilbert, "token_order hilbert", sink);
    }
    return {.kind = Sparsity::Kind::kSol,
            .order = order,
            .proxies = true,
            .masked_proxies = true,
            .tau = static_cast<float>(sol.tau),
            .threshold = sol.thresh_type,
            .sink_begin = static_cast<int>(sink.start),
            .sink_end = static_cast<int>(sink.stop)};
  }

  Sparsity operator()(const SkipSoftmax& skip) const {
    check_key_mask_only("SkipSoftmax");
    if (options_.softcap) {
      fail<NotImplementedError>("softcap is ", *options_.softcap, " but SkipSoftmax has no kernel ",
                                "with a softcap; leave out one of the two");
    }
    if (hides_by_position(problem_)) {
      check_no_rounded_padding(options_.causal ? "causal SkipSoftmax" : "SkipSoftmax in a window");
    }
    constexpr double kLargest = std::numeric_limits<float>::max();
    const double factor = std::clamp(skip.threshold_scale_factor, 0.0, kLargest);
    return {.kind = Sparsity::Kind::kSkip, .order = {}, .skip_factor = static_cast<float>(factor)};
  }

  Sparsity operator()(const BlockSparse& mode) const {
    check_no_modifiers("BlockSparse");
    if (!inputs_.pattern) fail("pattern is missing; BlockSparse needs the blocks to visit");
    const BlockPattern& pattern = *inputs_.pattern;
    check_pattern(pattern, problem_, mode.block_size, place());
    check_summaries(pattern, problem_.kv, mode.block_size, options_.layout, place());
    if (pattern.k_summary && options_.causal) {
      fail("causal is true but a block's summary mixes visible and hidden keys; turn causal off, ",
           "or leave out k_summary and v_summary");
    }
    check_key_mask_only("BlockSparse");
    check_no_rounded_padding("BlockSparse");
    return {.kind = Sparsity::Kind::kPattern,
            .order = {},
            .block_size = mode.block_size,
            .proxies = pattern.k_summary.has_value() && problem_.kv.tokens > 0,
            .masked_proxies = mode.masked_summaries};
  }

 private:
  [[nodiscard]] Place place() const { return {inputs_.q.device, {"q"}}; }
  [[nodiscard]] Dims mask_shape() const { return inputs_.mask ? shape_of(*inputs_.mask) : Dims{}; }

  void check_no_modifiers(const char* mode) const {
    const auto refuse = [mode](const char* name) {
      fail<NotImplementedError>(name, " is given but ", mode, " has no kernel for it; leave it ",
                                "out, or use dense attention");
    };
    if (options_.window != Window{}) refuse("window");
    if (options_.softcap) refuse("softcap");
    if (inputs_.sinks) refuse("sinks");
  }

  void check_self_attention(const char* mode, const char* why) const {
    if (problem_.q.tokens != problem_.kv.tokens) {
      fail("q has ", problem_.q.tokens, " tokens but k has ", problem_.kv.tokens, "; ", mode,
           " needs them equal, since ", why, ". BlockSparse and SkipSoftmax take two lengths");
    }
  }

  /// A block's mean has no meaning if its queries see different parts of it.
  void check_poolable(const char* mode) const {
    if (options_.causal) {
      fail("causal is true but ", mode, " averages blocks of keys, which would mix visible and ",
           "hidden ones; turn causal off, or use BlockSparse or SkipSoftmax");
    }
    if (problem_.dense_mask) {
      fail("mask has shape ", mask_shape(), " and varies by head or query, but ", mode,
           " averages blocks of keys, which would mix visible and hidden ones; leave out the ",
           "mask, or use dense attention");
    }
  }

  void check_key_mask_only(const char* mode) const {
    if (problem_.dense_mask) {
      fail<NotImplementedError>("mask has shape ", mask_shape(), " and varies by head or query; ",
                                mode, " takes a mask that broadcasts from [batch, 1, 1, keys]");
    }
  }

  /// See `kPaddingBias`.
  void check_no_rounded_padding(const char* mode) const {
    if (problem_.kv.quantized && problem_.kv.key_mask == KeyMask::kAdditive) {
      fail<NotImplementedError>(
          "mask is additive, and with 8-bit ", mode, " a query might see only keys that the ",
          "scales leave out as padding; a boolean mask works, and so does exact attention");
    }
  }

  void check_gate(Name name, const std::optional<Tensor>& gate) const {
    if (!gate) return;
    check_tensor(name, *gate, place());
    if (gate->dtype != inputs_.q.dtype) {
      fail<TypeError>(name, " has dtype ", gate->dtype, "; it needs that of q, ", inputs_.q.dtype);
    }
    if (!std::ranges::equal(shape_of(*gate), shape_of(inputs_.q))) {
      fail(name, " has shape ", shape_of(*gate), "; it needs the shape of q, ",
           shape_of(inputs_.q));
    }
  }

  /// The order of a grid that holds every token outside `fixed`.
  [[nodiscard]] Ordering ordering(Ordering::Kind kind, const char* user, TokenRange fixed) const {
    if (!options_.grid)
      fail("grid is missing; ", user, " needs the tokens' (frames, rows, columns)");
    const Grid grid = *options_.grid;
    std::uint64_t points = 1;
    for (const std::int64_t side : {grid.frames, grid.rows, grid.columns}) {
      if (side < 0 || side > Ordering::kMaxSide) {
        fail("grid is ", grid, "; each side must be 0 to ", Ordering::kMaxSide);
      }
      points *= static_cast<std::uint64_t>(side);
    }
    const auto tokens = static_cast<std::uint64_t>(problem_.q.tokens - (fixed.stop - fixed.start));
    if (points != tokens) {
      fail("grid is ", grid, ", which holds ", points, " tokens, but q has ", tokens,
           fixed.stop > 0 ? " outside the sink" : "", " in layout ", options_.layout,
           "; they must be equal");
    }
    if (points == 0 && kind != Ordering::Kind::kTiles) return {};
    return {.kind = kind,
            .frames = static_cast<int>(grid.frames),
            .rows = static_cast<int>(grid.rows),
            .columns = static_cast<int>(grid.columns),
            .fixed_begin = static_cast<int>(fixed.start),
            .fixed_end = static_cast<int>(fixed.stop)};
  }

  const Problem& problem_;
  const Inputs& inputs_;
  const Options& options_;
};

View optional_view(const std::optional<Tensor>& tensor, Layout layout) {
  return tensor && !is_empty(*tensor) ? view_of(*tensor, layout) : View{};
}

}  // namespace

Sparsity plan_sparsity(const Problem& problem, const Inputs& inputs, const Options& options) {
  if ((inputs.gate || inputs.fine_gate) && !uses<Vsa>(options)) {
    fail(inputs.gate ? "gate" : "fine_gate",
         " is given but sparse is not Vsa; only Vsa has gates, so leave it out");
  }
  if (inputs.pattern && !uses<BlockSparse>(options)) {
    fail("pattern is given but sparse is not BlockSparse; set that mode, or leave the pattern out");
  }
  if (!options.sparse) return {};
  validate(*options.sparse);
  if (problem.kv.tokens > kMaxSparseKeys) {
    fail("k has ", problem.kv.tokens, " tokens; the limit for sparse attention is ", kMaxSparseKeys,
         ", or ", kMaxSparseBlocks, " blocks of ", kBlock);
  }
  return std::visit(Planner(problem, inputs, options), *options.sparse);
}

SparseArgs sparse_args(const Problem& problem, const Inputs& inputs, Layout layout) {
  SparseArgs args;
  args.gate = optional_view(inputs.gate, layout);
  args.fine_gate = optional_view(inputs.fine_gate, layout);
  if (inputs.pattern) {
    args.pattern = pattern_view(*inputs.pattern, problem.q.heads);
    args.k_summary = optional_view(inputs.pattern->k_summary, layout);
    args.v_summary = optional_view(inputs.pattern->v_summary, layout);
  }
  return args;
}

}  // namespace fovea::detail

#include "core/sparse/methods.hpp"

namespace fovea {
namespace detail {

void Planner::check_no_modifiers() const {
  const auto refuse = [this](const char* name) {
    fail<NotImplementedError>(name, " is given but ", method, " has no kernel for it; leave it ",
                              "out, or use dense attention");
  };
  if (options.window != Window{}) refuse("window");
  if (options.softcap) refuse("softcap");
  if (call.inputs.sinks) refuse("sinks");
}

void Planner::check_no_cap() const {
  if (options.softcap) {
    fail<NotImplementedError>("softcap is ", *options.softcap, " but ", method, " has no kernel ",
                              "with a softcap; leave out one of the two");
  }
}

void Planner::check_self_attention(const char* why) const {
  if (problem.q.tokens != problem.kv.tokens) {
    fail("q has ", problem.q.tokens, " tokens but k has ", problem.kv.tokens, "; ", method,
         " needs them equal, since ", why, ". BlockSparse and SkipSoftmax take two lengths");
  }
}

void Planner::check_poolable() const {
  if (options.causal) {
    fail("causal is true but ", method, " averages blocks of keys, which would mix visible and ",
         "hidden ones; turn causal off, or use BlockSparse or SkipSoftmax");
  }
  if (const auto& mask = call.inputs.mask; mask && problem.dense_mask) {
    fail("mask has shape ", shape_of(*mask), " and varies by head or query, but ", method,
         " averages blocks of keys, which would mix visible and hidden ones; leave out the ",
         "mask, or use dense attention");
  }
}

void Planner::check_key_mask_only() const {
  if (const auto& mask = call.inputs.mask; mask && problem.dense_mask) {
    fail<NotImplementedError>("mask has shape ", shape_of(*mask), " and varies by head or query; ",
                              method, " takes a mask that broadcasts from [batch, 1, 1, keys]");
  }
}

void Planner::check_no_padding() const {
  if (problem.kv.key_mask != KeyMask::kNone || problem.kv.has_lengths) {
    fail<NotImplementedError>(problem.kv.has_lengths ? "kv_lengths" : "mask", " is given but ",
                              method, " takes no key padding; cut the padding off, or use a ",
                              "sparse mode that needs no training");
  }
}

void Planner::check_no_rounded_padding(const char* mode) const {
  if (problem.kv.quantized && problem.kv.key_mask == KeyMask::kAdditive) {
    fail<NotImplementedError>(
        "mask is additive, and with 8-bit ", mode, " a query might see only keys that the ",
        "scales leave out as padding; a boolean mask works, and so does exact attention");
  }
}

Box Planner::grid(const char* user, std::int64_t others, const char* where) const {
  if (!options.grid) fail("grid is missing; ", user, " needs the tokens' (frames, rows, columns)");
  const Grid grid = *options.grid;
  std::uint64_t points = 1;
  for (const std::int64_t side : {grid.frames, grid.rows, grid.columns}) {
    if (side < 0 || side > Ordering::kMaxSide) {
      fail("grid is ", grid, "; each side must be 0 to ", Ordering::kMaxSide);
    }
    points *= static_cast<std::uint64_t>(side);
  }
  const auto tokens = static_cast<std::uint64_t>(problem.q.tokens - others);
  if (points != tokens) {
    fail("grid is ", grid, ", which holds ", points, " tokens, but ",
         call.stage == Stage::kPool ? "x" : "q", " has ", tokens, others > 0 ? where : "",
         " in layout ", options.layout, "; they must be equal");
  }
  return points == 0 ? Box{} : box_of(grid);
}

Ordering Planner::ordering(Ordering::Kind kind, const char* user, TokenRange fixed) const {
  // Means were taken in that order already.
  if (call.stage == Stage::kSelect) return {};
  const Box box = grid(user, fixed.stop - fixed.start, " outside the sink");
  if (box.volume() == 0) return {};
  return {.kind = kind,
          .frames = box.frames,
          .rows = box.rows,
          .columns = box.columns,
          .fixed_begin = static_cast<int>(fixed.start),
          .fixed_end = static_cast<int>(fixed.stop)};
}

void check_sparsity(const char* name, double sparsity, const char* blocks) {
  if (std::isnan(sparsity) || sparsity < 0 || sparsity > 1) {
    fail(name, " is ", Exact{sparsity}, "; expected 0 to 1, the share of ", blocks, " left out");
  }
}

Sparsity declared(const Options& options) {
  if (!options.sparse) return {};
  return std::visit([](const auto& mode) { return declare(mode); }, *options.sparse);
}

Sparsity plan_sparsity(const Problem& problem, const Call& call, const Options& options) {
  const Inputs& inputs = call.inputs;
  Sparsity needs = declared(options);
  if ((inputs.gate || inputs.fine_gate) && !needs.takes_gates) {
    fail(inputs.gate ? "gate" : "fine_gate",
         " is given but sparse is not Vsa; only Vsa has gates, so leave it out");
  }
  if (inputs.pattern && !needs.takes_pattern) {
    fail("pattern is given but sparse is not BlockSparse; set that mode, or leave the pattern out");
  }
  if (!options.sparse) return needs;
  if (problem.kv.tokens > kMaxSparseKeys) {
    fail("k has ", problem.kv.tokens, " tokens; the limit for sparse attention is ", kMaxSparseKeys,
         ", or ", kMaxSparseBlocks, " blocks of ", kBlock);
  }
  const Planner planner{problem, call, options, needs.name};
  std::visit([&](const auto& mode) { fit(mode, planner, needs); }, *options.sparse);
  return needs;
}

}  // namespace detail

void validate(const Sparse& sparse) { detail::declared({.sparse = sparse}); }

}  // namespace fovea

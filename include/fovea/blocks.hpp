// Routing as two stages: `pool` takes the mean of each block of tokens, and `select` chooses
// routes from the means. Together they give the bits of `route`. Apart, they serve a router of
// one's own, and a sequence whose blocks lie on several devices. The rules of attention.hpp apply.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "fovea/attention.hpp"

namespace fovea {

struct PoolInputs {
  /// Q, K or V, as in `Inputs`.
  Tensor x{};
  /// A boolean mask that broadcasts to [B,1,1,S], and int32 [B] lengths. A token that they hide
  /// enters no mean, whatever it holds.
  std::optional<Tensor> mask{}, kv_lengths{};
};

struct Pooled {
  /// Like `x` with a token for each block, in its type or in fp32. An empty block's mean is zero.
  Tensor means{};
  /// int32 [B,N]: how many tokens each mean has.
  std::optional<Tensor> counts{};
};

/// Plans `pool`. Blocks are runs of 64 tokens, unless `options.sparse` is a mode that routes by
/// means: then they are that mode's, on `options.grid`. It also reads the layout and the backend.
Plan plan_pool(const PoolInputs& inputs, const Options& options = {});

/// The shape of `Pooled::means`, in the plan's layout.
std::array<std::int64_t, 4> pool_shape(const Plan& plan);

/// A length out of range gives its batch entry means of NaN, and counts of 0.
void pool(const Plan& plan, const PoolInputs& inputs, const Pooled& pooled, Buffer workspace,
          Stream stream = {});

struct SelectInputs {
  /// The means of consecutive query blocks: in fp32, as `route` takes them, or in the type of `k`.
  Tensor q{};
  /// The means of all key blocks, in the type of K.
  Tensor k{};
  /// The keys' `Pooled::counts`, whose batch axis may be 1. Without them, every block has keys.
  std::optional<Tensor> counts{};
};

/// Plans `select`. `options.sparse` is a mode that routes by means; the scale, the layout and the
/// backend are read too. The first mean of `inputs.q` is that of block `first_block` of the
/// sequence. `route_shape` gives the shape of the routes.
Plan plan_select(const SelectInputs& inputs, const Options& options, std::int64_t first_block = 0);

/// Fills the contiguous boolean `routes`, as `route` does for those query blocks.
void select(const Plan& plan, const SelectInputs& inputs, const Tensor& routes, Buffer workspace,
            Stream stream = {});

}  // namespace fovea

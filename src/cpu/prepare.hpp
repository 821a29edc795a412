// Packs K and V into blocks, in three passes: masks, then each head's statistics, then the blocks.
#pragma once

#include "cpu/layout.hpp"
#include "cpu/slots.hpp"

namespace fovea::cpu {

struct Packing {
  const KvFormat& format;
  const detail::PrepareArgs& args;
  const KvLayout& layout;
  detail::Sparsity sparse{};
  Slots slots{};
  /// The proxies' keys and values. Only `pack_blocks` reads them.
  detail::View k_summary{}, v_summary{};
};

/// Writes each entry's `Sequence` and `Biases`, and clears the rest of what precedes the blocks.
void pack_masks(const Packing& packing);
/// Writes the statistics and the blocks, after `pack_masks`.
void pack_blocks(const Packing& packing);

}  // namespace fovea::cpu

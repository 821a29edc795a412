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

  /// Prefetches for a pass over K or V that has come to `slot`.
  void prefetch_after(const detail::View& view, Place slot) const {
    if (slot.token + kRowsAhead >= (slots.is_native() ? format.tokens : layout.key_blocks * kBlock))
      return;
    slot.token = slots.token(slot.token + kRowsAhead);
    if (slot.token != Slots::kPadding) prefetch_row(view, slot, static_cast<int>(format.head_dim));
  }
};

/// Writes each entry's `Sequence` and `Biases`, and clears the rest of what precedes the blocks.
void pack_masks(const Packing& packing);
/// Writes the statistics and the blocks, after `pack_masks`.
void pack_blocks(const Packing& packing);

}  // namespace fovea::cpu

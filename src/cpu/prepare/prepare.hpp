// Packs K and V into blocks, in three passes: masks, then each head's statistics, then the blocks.
#pragma once

#include "cpu/prepare/slots.hpp"
#include "cpu/prepare/storage.hpp"

namespace fovea::cpu {

/// Where a key below its request's length lies in the caller's K or V.
inline Place locate(const detail::KeyMap& map, Place key) {
  const auto [page, slot] = map.place(static_cast<int>(key.batch), static_cast<int>(key.token));
  return {page, slot, key.head};
}

struct Packing {
  const KvFormat& format;
  const detail::PrepareArgs& args;
  const KvStorage& storage;
  const detail::Sparsity& sparse;
  Slots slots;
  /// The proxies' keys and values.
  detail::View k_summary{}, v_summary{};

  [[nodiscard]] std::int64_t token(Place slot) const {
    return slots.of(slot.batch, slot.head).token(slot.token);
  }

  /// After `place_keys`.
  [[nodiscard]] const Sequence& sequence(std::int64_t batch) const {
    return object_at<Sequence>(args.prepared, KvStorage::sequence_at(batch));
  }

  [[nodiscard]] Share share(std::int64_t batch) const {
    return storage.share(args.prepared, batch);
  }

  [[nodiscard]] Biases& biases(std::int64_t batch, std::int64_t block) const {
    return object_at<Biases>(args.prepared, storage.biases_at(share(batch), block));
  }

  /// Prefetches for a pass over K or V that has come to `slot`.
  void prefetch_after(const detail::View& view, Place slot, const detail::KeyMap& map = {}) const {
    const std::int64_t end =
        slots.is_native() ? sequence(slot.batch).length : storage.key_blocks * kBlock;
    if (slot.token + kRowsAhead >= end) return;
    slot.token = token({slot.batch, slot.token + kRowsAhead, slot.head});
    if (slot.token == Slots::kPadding) return;
    prefetch_row(view, locate(map, slot), static_cast<int>(format.head_dim));
  }
};

/// Fills the order, writes each entry's `Share`, `Sequence` and `Biases`, and clears the rest of
/// what precedes the blocks.
void place_keys(const Packing& packing);

}  // namespace fovea::cpu

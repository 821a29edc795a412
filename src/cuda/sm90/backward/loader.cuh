// The one thread that walks a tile's stream, and copies it into the ring.
#pragma once

#include "cuda/backward/walk.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/backward/shared_memory.cuh"

namespace fovea::cuda::sm90::backward {

template <Tiling Tiles>
class Loader {
 public:
  FOVEA_INLINE Loader(const Sweep& sweep, SharedMemory<Tiles>& shared)
      : sweep_(sweep), shared_(shared) {}

  FOVEA_INLINE void run(const Resident& tile, const Share& share) {
    const Sheet& resident = sweep_.resident;
    shared_.tile_full.arrive_expecting(sizeof(shared_.tile));
    copy_bulk(shared_.tile,
              resident.strips_of(resident.index(tile.head, tile.block), Tiles.head_dim),
              sizeof(shared_.tile), shared_.tile_full);
    const Walk walk(sweep_, Tiles.side(), tile);
    if constexpr (Tiles.routed) {
      // A short block sends only its strips that hold tokens, and the next block follows at once.
      walk.along_routes([&](int block, int index) {
        const std::uint8_t* lengths = sweep_.slots.lengths;
        send(index, lengths != nullptr ? ceil_div<int>(lengths[block], kStrip) : kBlockStrips,
             walk.lead(block));
      });
      if (filled_ > 0) copy(sweep_.streamed.void_index(), 0, kBlockStrips - filled_);
    } else {
      walk.along_range(share, [&](int block, int index) {
        open(walk.lead(block));
        copy(index, 0, kBlockStrips);
      });
    }
    Slot& slot = shared_.slots[at_.stage];
    slot.empty.wait(at_.lap ^ 1);
    shared_.notes[at_.stage].kind = Note::kEnd;
    slot.full.arrive();
  }

 private:
  FOVEA_INLINE void send(int index, int strips, unsigned lead) {
#pragma unroll 1
    for (int sent = 0; sent < strips;) {
      if (filled_ == 0) open(lead);
      const int count = min(strips - sent, kBlockStrips - filled_);
      copy(index, sent, count);
      sent += count;
    }
  }

  /// Starts the next step. Only blocks that have no positions to compare ever share one.
  FOVEA_INLINE void open(unsigned lead) {
    const unsigned reach = static_cast<unsigned>(sweep_.before) + sweep_.after;
    const bool whole = lead - (Tiles.groups() * kBlock - 1) <= reach && lead <= reach &&
                       lead + (kBlock - 1) <= reach;
    Slot& slot = shared_.slots[at_.stage];
    slot.empty.wait(at_.lap ^ 1);
    shared_.notes[at_.stage] = {whole ? Note::kWhole : Note::kCut, lead};
    slot.full.arrive_expecting(Tiles.block_bytes() + kBlockStrips * sizeof(Terms));
  }

  FOVEA_INLINE void copy(int index, int first, int count) {
    constexpr int kBytes = strip_bytes(Tiles.head_dim);
    const Sheet& from = sweep_.streamed;
    const int filled = Tiles.routed ? filled_ : 0;
    Barrier& full = shared_.slots[at_.stage].full;
    copy_bulk(shared_.stream[at_.stage] + filled * kBytes,
              from.strips_of(index, Tiles.head_dim) + first * kBytes, count * kBytes, full);
    copy_bulk(shared_.terms[at_.stage] + filled, from.terms_of(index) + first,
              count * sizeof(Terms), full);
    filled_ = (filled + count) % kBlockStrips;
    if (filled_ == 0) at_.advance();
  }

  const Sweep& sweep_;
  SharedMemory<Tiles>& shared_;
  Cursor<Tiles.stages()> at_;
  /// Strips in the step that is being filled.
  int filled_ = 0;
};

}  // namespace fovea::cuda::sm90::backward

// Between the backward loop's products: scores become weights, and weights the scores' gradients.
#pragma once

#include "cuda/sm90/backward/products.cuh"

namespace fovea::cuda::sm90::backward {

/// One of the terms of a thread's columns. A load would wait behind the products that its warp has
/// started, so they are all read before those, and in a way that the assembler does not put off.
struct ColumnTerms {
  float of[kPerBlock / 2];

  FOVEA_INLINE ColumnTerms(const Terms* terms, float (Terms::*which)[kStrip]) {
    const unsigned address = shared_address(terms->*which) + threadIdx.x % 4 * sizeof(float2);
#pragma unroll
    for (int strip = 0; strip < kBlockStrips; ++strip) {
      asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(of[2 * strip]), "=f"(of[2 * strip + 1])
                   : "r"(address + strip * static_cast<unsigned>(sizeof(Terms)))
                   : "memory");
    }
  }
};

template <class T, Tiling Tiles>
class Weigher {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr bool kOfQueries = Tiles.side() == kQueries;

 public:
  /// For block `index` of the resident sheet.
  FOVEA_INLINE Weigher(const Sweep& sweep, const Resident& tile, int index)
      : sweep_(sweep), index_(index), offsets_(own_offsets(sweep.resident, index)) {
    if constexpr (kOfQueries) {
      const Terms* terms = sweep.resident.terms_of(index) + own_row() / kStrip;
      deltas_ = {terms[0].deltas[own_row() % kStrip], terms[1].deltas[own_row() % kStrip]};
    } else {
      // The row of a key that takes no part may hold anything, unless it enters dQ.
      const auto counts = [](float bias) {
        return bias != 0 && (Tiles.both() || bias > -INFINITY);
      };
      biased_ = any_lane(counts(offsets_[0]) || counts(offsets_[1]));
    }
    if constexpr (kIsHalf) {
      const Sheet& keys = kOfQueries ? sweep.streamed : sweep.resident;
      const int head = kOfQueries ? tile.head / sweep.group : tile.head;
      factor_ = sweep.magnitudes[tile.batch * keys.heads + head].gradient_factor();
    }
  }

  FOVEA_INLINE void weigh(Scores& scores, const ColumnTerms& columns, bool cut,
                          const Note& note) const {
    const float scale = sweep_.scale * detail::kLog2E;
    const auto exponents = [&](auto adjust) {
#pragma unroll
      for (int i = 0; i < kPerBlock; ++i) {
        const float x = adjust(i, fmaf(scores[i], scale, columns.of[own_column_of(i)]));
        // No weight is above 1, though the LSE of an 8-bit forward pass may say so. Mirroring the
        // exponent keeps that bound, and takes no instruction.
        scores[i] = fast_exp2(kIsHalf ? min_or_nan(x, Magnitudes::kWeightExponent) : -fabsf(x));
      }
    };
    if (!cut && !biased_) {
      return exponents([&](int i, float x) { return kOfQueries ? x + offsets_[row_of(i)] : x; });
    }
    // Keys read their biases again, which frees two registers in the loop.
    const PerRow offsets = kOfQueries ? offsets_ : own_offsets(sweep_.resident, index_);
    const unsigned reach = static_cast<unsigned>(sweep_.before) + sweep_.after;
    const unsigned lead = note.lead + first_column() - first_row();
    exponents([&](int i, float x) {
      const bool sees = lead + column_offset(own_column_of(i)) - 8 * row_of(i) <= reach;
      return sees ? x + offsets[row_of(i)] : -INFINITY;
    });
  }

  /// Turns the gradients of the weights into those of the scores, where the rows are queries.
  FOVEA_INLINE void chain(Scores& gradients, const Scores& weights) const {
#pragma unroll
    for (int i = 0; i < kPerBlock; ++i) chain(gradients[i], weights[i], deltas_[row_of(i)]);
  }

  /// Where they are keys, registers have room for the weights only as they were packed.
  FOVEA_INLINE void chain(Scores& gradients, const Packed& weights,
                          const ColumnTerms& deltas) const {
#pragma unroll
    for (int i = 0; i < kPerBlock; ++i) {
      const float2 pair = unpack_pair<T>(weights[i / 2]);
      chain(gradients[i], i % 2 == 0 ? pair.x : pair.y, deltas.of[own_column_of(i)]);
    }
  }

 private:
  FOVEA_INLINE void chain(float& gradient, float weight, float delta) const {
    gradient = (gradient - delta) * weight;
    if (kIsHalf) gradient *= factor_;
  }

  const Sweep& sweep_;
  int index_;
  PerRow offsets_, deltas_{};
  bool biased_ = false;
  float factor_ = 1;
};

}  // namespace fovea::cuda::sm90::backward

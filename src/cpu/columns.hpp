// A panel's worth of queries or keys, channel by channel. In this order rotating, scaling and
// packing all work on whole vectors of tokens.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cpu/rows.hpp"

namespace fovea::cpu {

/// One number for each token of a panel.
using PerToken = std::array<float, kPanel>;

/// Encodes `depth` rows of `kPanel` floats as the rows of a panel, or of `Tile::queries`.
template <class Codec>
void pack(const float* source, std::ptrdiff_t source_pitch, int depth, void* target,
          std::size_t target_pitch_bytes = sizeof(typename Codec::Code) * Codec::kGroup * kPanel) {
  using Word = std::conditional_t<Codec::kGroup == 1, typename Codec::Code, std::uint32_t>;
  auto* out = static_cast<std::byte*>(target);
  for (int row = 0; row < depth; row += Codec::kGroup, out += target_pitch_bytes) {
    std::array<Word, kPanel> codes;
#pragma omp simd
    for (int i = 0; i < kPanel; ++i) {
      Word word = Codec::encode(source[row * source_pitch + i]);
      if constexpr (Codec::kGroup > 1) {
#pragma GCC unroll 4
        for (int part = 1; part < Codec::kGroup; ++part) {
          const Word code = Codec::encode(source[(row + part) * source_pitch + i]);
          word |= code << (32 / Codec::kGroup * part);
        }
      }
      codes[i] = word;
    }
    std::memcpy(out, codes.data(), sizeof codes);
  }
}

class Columns {
 public:
  /// `depth` is a multiple of 4, and the rows are zero from their head size up to it.
  Columns(const Rows& rows, int depth);

  /// The signs of `rotation_sign`, then the Walsh-Hadamard transform, which is not normalised:
  /// it multiplies every product of a query and a key by `depth`, a power of two.
  void rotate();
  [[nodiscard]] PerToken dot(const PerChannel& row) const;
  [[nodiscard]] PerToken sums() const;
  /// Each token's largest magnitude; with `pairs`, also of the sums of channels 2i and 2i + 1.
  /// A token that is not finite gives NaN.
  [[nodiscard]] PerToken magnitudes(bool pairs) const;
  /// Scales each token so that its entry of `magnitudes` becomes the largest number of `coding`.
  /// Returns the scales that undo this.
  PerToken fit(const PerToken& magnitudes, QkFormat format);
  /// Rounds to INT8 or E4M3, but keeps floats.
  void round_to(Coding coding);

  template <class Codec, class... Pitch>
  void pack_as(void* target, Pitch... pitch_bytes) const {
    pack<Codec>(data_.data(), kPanel, depth_, target, pitch_bytes...);
  }

 private:
  /// Calls `body(channel, token, value)`.
  template <class Self, class Body>
  static void for_each(Self& self, Body body);

  std::array<float, std::size_t{kMaxChannels} * kPanel> data_;
  int depth_;
};

}  // namespace fovea::cpu

// The matrix product of a packed panel with the rows of a tile. It serves both K.Q and V.P.
#pragma once

#include "cpu/kernels/simd.hpp"

namespace fovea::cpu {

template <class Isa>
class Product {
  using V = Simd<Isa>;
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

 public:
  static constexpr bool kMultipliesBf16 =
      requires(Floats sum, Ints x) { Isa::dot_bf16(sum, x, x); };
  static constexpr bool kMultipliesInt8 = requires(Ints x) { Isa::dot_int8(x, x, x); };

  struct Operands {
    const std::byte* panel;
    Coding coding;
    int depth;
    /// `Tile::queries` or `Tile::scores`.
    const float* rows;
    /// As in `KeyBlock`.
    std::ptrdiff_t ahead;
  };

  static constexpr int bytes_of(Coding coding) {
    switch (coding) {
      case Coding::kInt8:
      case Coding::kFp8:
        return 1;
      case Coding::kFloat16:
      case Coding::kBFloat16:
        return 2;
      case Coding::kFloat32:
        break;
    }
    return 4;
  }

  /// Calls `take(row, lane, sums)` for each of the panel's `kPanel` rows and each vector of
  /// queries.
  template <class Take>
  static void multiply(Tile& tile, const Operands& in, Take take) {
    const Prefetch next{in.panel + in.ahead, in.depth * kPanel * bytes_of(in.coding)};
    if constexpr (kMultipliesBf16) {
      if (in.coding == Coding::kBFloat16) {
        return sweep<Bf16Dot>(in.panel, in.depth / 2, in.rows, tile.count, next, take);
      }
    }
    if constexpr (kMultipliesInt8) {
      if (in.coding == Coding::kInt8) {
        return sweep<Int8Dot>(in.panel, in.depth / 4, in.rows, tile.count, next,
                              [&tile, take](int row, int lane, Ints sums) {
                                sums -= V::template load<Ints>(tile.excess + lane);
                                take(row, lane, V::to_floats(sums));
                              });
      }
    }
    multiply_floats(tile, in, take);
  }

  /// Likewise where the rows are floats whatever the panel's coding.
  template <class Take>
  static void multiply_floats(Tile& tile, const Operands& in, Take take) {
    const Prefetch next{in.panel + in.ahead, in.depth * kPanel * bytes_of(in.coding)};
    sweep<FloatDot>(widen(tile, in), in.depth, in.rows, tile.count, next, take);
  }

  /// Likewise with `kPanel` rows of scores for a panel: sums over `queries`, and over as many of
  /// `rows`, whose first `channels` are the lanes.
  template <class Take>
  static void multiply_over_queries(const ScoreRow* scores, int queries, const ScoreRow* rows,
                                    int channels, Take take) {
    sweep<ScoreDot>(scores, queries, rows[0], channels, {nullptr, 0}, take);
  }

 private:
  /// Words from one row of the broadcast operand to the next, and from one depth to the next.
  struct InPanel {
    static constexpr std::ptrdiff_t kRowStep = 1, kDepthStep = kPanel;
  };
  struct FloatDot : InPanel {
    using Word = float;
    using Words = Floats;
    using Sums = Floats;
    static Sums add(Sums sums, Word packed, Words lanes) { return sums + packed * lanes; }
  };
  struct ScoreDot : FloatDot {
    static constexpr std::ptrdiff_t kRowStep = kPitch, kDepthStep = 1;
  };
  struct Bf16Dot : InPanel {
    using Word = std::int32_t;
    using Words = Ints;
    using Sums = Floats;
    static Sums add(Sums sums, Word packed, Words lanes) {
      return Isa::dot_bf16(sums, Ints{} + packed, lanes);
    }
  };
  struct Int8Dot : InPanel {
    using Word = std::int32_t;
    using Words = Ints;
    using Sums = Ints;
    static Sums add(Sums sums, Word packed, Words lanes) {
      return Isa::dot_int8(sums, Ints{} + packed, lanes);
    }
  };

  /// The same panel of the next block, fetched into L2 a little at a time.
  struct Prefetch {
    const std::byte* from;
    int bytes;

    void issue() {
      constexpr int kLine = 64;
      for (int line = 0; line < 2 * Isa::kRows && bytes > 0; ++line) {
        __builtin_prefetch(from, 0, 2);
        from += kLine;
        bytes -= kLine;
      }
    }
  };

  static const void* widen(Tile& tile, const Operands& in) {
    float* out = tile.widened[0];
    const std::byte* panel = in.panel;
    const std::ptrdiff_t size = std::ptrdiff_t{in.depth} * kPanel;
    switch (in.coding) {
      case Coding::kFloat32:
        return panel;
      case Coding::kFloat16:
        for (std::ptrdiff_t i = 0; i < size; i += V::kLanes) {
          V::store(out + i, Isa::widen_fp16(panel + 2 * i));
        }
        break;
      case Coding::kBFloat16:
        widen_words<2>(panel, size, out, [](Ints words, int part) {
          return V::from_bits(part == 0 ? words << 16 : words & V::kHighHalf);
        });
        break;
      case Coding::kInt8:
        widen_words<4>(panel, size, out, [](Ints words, int part) {
          return V::to_floats(((words >> (8 * part)) & 0xff) - kKeyOffset);
        });
        break;
      case Coding::kFp8:
        for (std::ptrdiff_t i = 0; i < size; ++i) {
          out[i] = kFp8Table.values[static_cast<std::uint8_t>(panel[i])];
        }
        break;
    }
    return out;
  }

  template <int kParts, class Decode>
  static void widen_words(const std::byte* panel, std::ptrdiff_t size, float* out, Decode decode) {
    for (std::ptrdiff_t i = 0; i < size; i += std::ptrdiff_t{kParts} * kPanel) {
      for (int row = 0; row < kPanel; row += V::kLanes, panel += sizeof(Ints)) {
        const auto words = V::template load<Ints>(panel);
        for (int part = 0; part < kParts; ++part) {
          V::store(&out[i + std::ptrdiff_t{part} * kPanel + row], decode(words, part));
        }
      }
    }
  }

  /// Covers the queries from `lane` on with strips of `kVectors` vectors, then narrower ones.
  template <class Dot, int kVectors = Isa::kVectors, class Take>
  static void sweep(const void* panel, int words, const float* rows, int count, Prefetch next,
                    Take take, int lane = 0) {
    for (; lane + (kVectors - 1) * V::kLanes < count; lane += kVectors * V::kLanes) {
      for (int row = 0; row < kPanel; row += Isa::kRows) {
        next.issue();
        register_block<Dot, kVectors>(
            static_cast<const typename Dot::Word*>(panel) + row * Dot::kRowStep, words, rows + lane,
            row, lane, take);
      }
    }
    if constexpr (kVectors > 1)
      sweep<Dot, kVectors - 1>(panel, words, rows, count, next, take, lane);
  }

  // NOLINTBEGIN(*-avoid-c-arrays)
  template <class Dot, int kVectors, class Take>
  [[gnu::always_inline]] static void register_block(const typename Dot::Word* packed, int words,
                                                    const float* rows, int row, int lane,
                                                    Take take) {
    typename Dot::Sums sums[Isa::kRows][kVectors] = {};
#pragma GCC unroll 2
    for (int word = 0; word < words; ++word, packed += Dot::kDepthStep, rows += kPitch) {
      typename Dot::Words lanes[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        lanes[v] = V::template load<typename Dot::Words>(&rows[v * V::kLanes]);
      }
#pragma GCC unroll 16
      for (int r = 0; r < Isa::kRows; ++r) {
        const auto one = V::template load<typename Dot::Word>(packed + r * Dot::kRowStep);
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], one, lanes[v]);
      }
    }
#pragma GCC unroll 16
    for (int r = 0; r < Isa::kRows; ++r) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) take(row + r, lane + v * V::kLanes, sums[r][v]);
    }
  }
  // NOLINTEND(*-avoid-c-arrays)
};

}  // namespace fovea::cpu

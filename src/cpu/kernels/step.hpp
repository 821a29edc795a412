// One step of flash attention (arXiv 2205.14135): a tile of queries meets one block of keys.
#pragma once

#include "cpu/kernels/gradient.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/kernels/truncating.hpp"

namespace fovea::cpu {

template <class Isa>
class Step {
  using V = Simd<Isa>;
  using P = Product<Isa>;
  using Floats = typename V::Floats;

 public:
  static constexpr Kernel kernel() noexcept {
    return {.multiplies_bf16 = P::kMultipliesBf16,
            .multiplies_int8 = P::kMultipliesInt8,
            .limits_pairs = Isa::kLimitsPairs,
            .score = score,
            .cap = cap,
            .accumulate = accumulate,
            .differentiate = Gradient<Isa>::differentiate,
            .multiply_truncating = Truncating<Isa>::multiply};
  }

 private:
  static void score(Tile& tile, const KeyBlock& block) {
    [[maybe_unused]] const typename Isa::Mode mode;
    typename P::Operands in{block.keys, tile.key_coding, tile.depth, tile.queries[0], block.ahead};
    for (int key = 0; key < block.count; key += kPanel) {
      ScoreRow* scores = block.scores + key;
      const float* factor = tile.factor;
      if (block.key_scales == nullptr) {
        P::multiply(tile, in, [=](int row, int lane, Floats sums) {
          V::store(scores[row] + lane, sums * V::load(factor + lane));
        });
      } else {
        P::multiply(tile, in, [=, scales = block.key_scales + key](int row, int lane, Floats sums) {
          V::store(scores[row] + lane,
                   sums * __builtin_fabsf(scales[row]) * V::load(factor + lane));
        });
      }
      in.panel += tile.depth * kPanel * P::bytes_of(in.coding);
    }
  }

  static void cap(const Tile& tile, const KeyBlock& block, float limit) {
    [[maybe_unused]] const typename Isa::Mode mode;
    const float inverse = 1 / limit;
    for (int key = 0; key < block.count; ++key) {
      for (int lane = 0; lane < tile.count; lane += V::kLanes) {
        float* scores = block.scores[key] + lane;
        V::store(scores, V::tanh(V::load(scores) * inverse) * limit);
      }
    }
  }

  static void accumulate(Tile& tile, const KeyBlock& block) {
    [[maybe_unused]] const typename Isa::Mode mode;
    for (int lane = 0; lane < tile.count; lane += V::kLanes)
      softmax(tile, block.scores, lane, block.count);
    typename P::Operands in{block.values, tile.value_coding, block.count, block.scores[0],
                            block.ahead};
    for (int channel = 0; channel < tile.channels; channel += kPanel) {
      // Each block's sums start from zero, so rounding errors grow with blocks and not with keys.
      P::multiply(tile, in,
                  [out = tile.out + channel, decay = tile.decay](int row, int lane, Floats sums) {
                    float* total = out[row] + lane;
                    V::store(total, V::load(total) * V::load(decay + lane) + sums);
                  });
      in.panel += kBlock * kPanel * P::bytes_of(in.coding);
    }
  }

  struct Sums {
    Floats exact, rounded;
  };

  /// Replaces one vector of queries' scores by their weights, in the form that the product reads.
  static void softmax(Tile& tile, ScoreRow* scores, int lane, int keys) {
    const Floats block_max = highest_score(scores, lane, keys);
    const Floats old_max = V::load(tile.max + lane);
    const Floats max = V::at_least(old_max, block_max);
    const Floats decay = V::exp2(old_max - max);

    const Sums sums = P::kMultipliesBf16 && tile.value_coding == Coding::kBFloat16
                          ? weigh_bf16(scores, lane, keys, max)
                          : weigh(scores, lane, keys, max);
    V::store(tile.max + lane, max);
    V::store(tile.decay + lane, decay);
    V::store(tile.sum + lane, V::load(tile.sum + lane) * decay + sums.exact);
    V::store(tile.rounded_sum + lane, V::load(tile.rounded_sum + lane) * decay + sums.rounded);
  }

  /// Passes over NaN, which reaches the result through its weight.
  static Floats highest_score(const ScoreRow* scores, int lane, int keys) {
    const auto at = [&](int key) { return V::load(scores[key] + lane); };
    // Four chains hide the latency of a maximum.
    Floats a = V::splat(detail::kNoScore);
    Floats b = a;
    Floats c = a;
    Floats d = a;
    for (int key = 0; key < keys; key += 4) {
      a = V::at_least(a, at(key));
      b = V::at_least(b, at(key + 1));
      c = V::at_least(c, at(key + 2));
      d = V::at_least(d, at(key + 3));
    }
    return V::at_least(V::at_least(a, b), V::at_least(c, d));
  }

  static Sums weigh(ScoreRow* scores, int lane, int keys, Floats max) {
    Floats sum{};
    for (int key = 0; key < keys; key += 2) {
      const Floats even = V::exp2(V::load(scores[key] + lane) - max);
      const Floats odd = V::exp2(V::load(scores[key + 1] + lane) - max);
      V::store(scores[key] + lane, even);
      V::store(scores[key + 1] + lane, odd);
      sum += even + odd;
    }
    return {sum, sum};
  }

  /// Two keys share a word, so the weights overwrite only scores that have been read.
  static Sums weigh_bf16(ScoreRow* scores, int lane, int keys, Floats max) {
    Sums sums{};
    for (int key = 0; key < keys; key += 2) {
      const Floats even = V::exp2(V::load(scores[key] + lane) - max);
      const Floats odd = V::exp2(V::load(scores[key + 1] + lane) - max);
      const Floats low = V::round_to_bf16(even);
      const Floats high = V::round_to_bf16(odd);
      V::store(scores[key / 2] + lane, ((V::bits(low) >> 16) & 0xffff) | V::bits(high));
      sums.exact += even + odd;
      sums.rounded += low + high;
    }
    return sums;
  }
};

}  // namespace fovea::cpu

// One step of flash attention's backward pass (arXiv 2205.14135), once a tile has both of its
// products with a block: S = K.Q and dP = V.dO. The other three products are in fp32.
#pragma once

#include "cpu/kernels/product.hpp"

namespace fovea::cpu {

template <class Isa>
class Gradient {
  using V = Simd<Isa>;
  using P = Product<Isa>;
  using Floats = typename V::Floats;

 public:
  static void differentiate(GradientTile& tile, const GradientBlock& block) {
    [[maybe_unused]] const typename Isa::Mode mode;
    weigh(tile, block);
    add_to_keys(tile.forward, block.forward, tile.d_out_rows, block.dv);
    add_to_keys(tile.reverse, block.reverse, tile.q_rows, block.dk);
    add_to_queries(tile.reverse, block.reverse);
  }

 private:
  /// Replaces S by the weights P, and dP by dS.
  static void weigh(const GradientTile& tile, const GradientBlock& block) {
    for (int lane = 0; lane < tile.forward.count; lane += V::kLanes) {
      const Floats lse = V::load(tile.lse + lane);
      const Floats delta = V::load(tile.delta + lane);
      for (int key = 0; key < block.forward.count; ++key) {
        float* score = block.forward.scores[key] + lane;
        float* gradient = block.reverse.scores[key] + lane;
        // No weight is above 1, though a rounded LSE may lie below a score.
        const Floats weight = V::exp2(-V::at_least(lse - V::load(score), Floats{}));
        V::store(score, weight);
        V::store(gradient, weight * (V::load(gradient) - delta));
      }
    }
  }

  /// dV += P.dO, or dK += dS.Q.
  static void add_to_keys(const Tile& tile, const KeyBlock& block, const ScoreRow* rows,
                          float* sums) {
    const std::ptrdiff_t channels = tile.channels;
    for (int key = 0; key < block.count; key += kPanel, sums += kPanel * channels) {
      P::multiply_over_queries(block.scores + key, tile.count, rows, tile.channels,
                               [=](int row, int lane, Floats part) {
                                 float* total = sums + row * channels + lane;
                                 V::store(total, V::load(total) + part);
                               });
    }
  }

  /// dQ += K.dS. The block's values are the keys.
  static void add_to_queries(Tile& tile, const KeyBlock& block) {
    typename P::Operands in{block.values, tile.value_coding, block.count, block.scores[0],
                            block.ahead};
    for (int channel = 0; channel < tile.channels; channel += kPanel) {
      P::multiply_floats(tile, in, [out = tile.out + channel](int row, int lane, Floats part) {
        V::store(out[row] + lane, V::load(out[row] + lane) + part);
      });
      in.panel += kBlock * kPanel * P::bytes_of(in.coding);
    }
  }
};

}  // namespace fovea::cpu

// The key walk of sparse attention: a query block's routes in ascending order, then the proxies.
#pragma once

#include "cuda/attend/key_walk.hpp"

namespace fovea::cuda {

template <int Blocks>
class RoutedWalk {
 public:
  static constexpr int kBlocks = Blocks;

  FOVEA_INLINE RoutedWalk(const WalkParams& p, const Tile& tile) : p_(p), batch_(tile.batch) {
    const KeySpan span = p.keys.span(tile.batch);
    bits_ = p.routes.row_bits(p.route_row(tile));
    count_ = p.routed_blocks(tile, 0);
    end_ = span.end;
    diagonal_ = p.diagonal(span, tile);
  }

  [[nodiscard]] FOVEA_INLINE bool valid() const { return count_ != Routes::kMalformed; }
  [[nodiscard]] FOVEA_INLINE int steps() const {
    return valid() ? routed_steps() + ceil_div(p_.proxies.blocks, Blocks) : 0;
  }

  [[nodiscard]] FOVEA_INLINE Step<Blocks> step(int index) {
    Step<Blocks> step{.flags = 0, .end = end_, .diagonal = diagonal_};
    const int past = index - routed_steps();
#pragma unroll
    for (int i = 0; i < Blocks; ++i) {
      if (past >= 0) {
        step.blocks[i] = past * Blocks + i;
        step.flags = kProxies | kBiased;
      } else {
        step.blocks[i] = index * Blocks + i < count_ ? next_block() : p_.keys.blocks;
        step.flags |= block_flags(p_.keys, batch_, step.blocks[i], diagonal_);
      }
    }
    return step;
  }

  /// Writes a lane's share of the biases of a step of proxies. A visited block has no proxy.
  FOVEA_INLINE void write_proxy_biases(const Tile& tile, const Step<Blocks>& step, float* biases,
                                       int lane) const {
    const Keys& proxies = p_.proxies;
#pragma unroll
    for (int i = 0; i < Blocks * kBlock; i += kWarp) {
      const int proxy = step.blocks[0] * kBlock + i + lane;
      const int read = min(proxy, proxies.tokens - 1);
      const float bias = p_.biases(tile, true, 0)[read];
      const bool visited = Routes::has(bits_, read * p_.proxy_span);
      biases[i + lane] = visited || proxy != read ? -INFINITY : bias;
    }
  }

 private:
  [[nodiscard]] FOVEA_INLINE int routed_steps() const { return ceil_div(count_, Blocks); }

  FOVEA_INLINE int next_block() {
    while (unvisited_ == 0) unvisited_ = bits_[++word_];
    const int bit = lowest_bit(unvisited_);
    unvisited_ &= unvisited_ - 1;
    return word_ * 32 + bit;
  }

  const WalkParams& p_;
  const std::uint32_t* bits_;
  int batch_, count_, end_, diagonal_;
  int word_ = -1;
  std::uint32_t unvisited_ = 0;
};

}  // namespace fovea::cuda

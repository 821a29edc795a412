// Routes as bits, in blocks of `kBlock` slots each way: what a forward pass leaves for the
// backward.
#pragma once

#include "cpu/route/route.hpp"

namespace fovea::cpu {

/// Finds a tile's words in `SparseArgs::route_bits`.
class RouteBits {
 public:
  RouteBits(const detail::Problem& problem, std::int64_t batch_stride)
      : rows_(blocks_of(problem, problem.q.tokens)),
        columns_(blocks_of(problem, problem.kv.tokens)),
        words_(detail::ceil_div(columns_, detail::kWordBits)),
        batch_stride_(batch_stride) {}

  void clear(const detail::Problem& problem, std::uint32_t* bits) const {
    for (std::int64_t batch = 0; batch < problem.q.batch; ++batch) {
      std::fill_n(bits + batch * batch_stride_, problem.q.heads * rows_ * words_, 0);
    }
  }

  /// Sets a route's bits in each of the tile's rows, which start cleared.
  void write(const TileJob& job, std::span<const std::uint8_t> route, std::uint32_t* bits) const {
    const int group = job.problem.sparse.key_block_size / kBlock;
    std::uint32_t* row = bits + first_word(job);
    for (int query = 0; query < job.count; query += kBlock, row += words_) {
      for (int block = 0; block < columns_; ++block) {
        row[block / detail::kWordBits] |= std::uint32_t{route[block / group]}
                                          << (block % detail::kWordBits);
      }
    }
  }

  [[nodiscard]] bool visits(const TileJob& job, int block, const std::uint32_t* bits) const {
    const std::uint32_t word = bits[first_word(job) + block / detail::kWordBits];
    return ((word >> (block % detail::kWordBits)) & 1) != 0;
  }

 private:
  static int blocks_of(const detail::Problem& problem, std::int64_t tokens) {
    return static_cast<int>(
        detail::ceil_div<std::int64_t>(problem.sparse.order.slots(tokens), kBlock));
  }

  [[nodiscard]] std::int64_t first_word(const TileJob& job) const {
    const std::int64_t row = job.first.head * rows_ + job.first.token / kBlock;
    return job.first.batch * batch_stride_ + row * words_;
  }

  int rows_, columns_, words_;
  std::int64_t batch_stride_;
};

}  // namespace fovea::cpu

// The block means that routers score, and that proxies and a coarse term are made of.
#pragma once

#include "cpu/attend/query_tile.hpp"
#include "cpu/prepare/prepare.hpp"

namespace fovea::cpu {

/// Per head, the mean key of each block, and if the call needs them the mean values and each
/// channel's variance over the mean keys. Means are rounded to the inputs' type, but stored as
/// floats.
class BlockMeans {
 public:
  /// A mode without means takes no bytes.
  BlockMeans(const detail::Problem& problem, void* buffer);
  [[nodiscard]] std::size_t bytes() const;
  /// After `place_keys`. A block with no present key has zero means. `weights` is null, or
  /// says what each key weighs in its block, as [head][slot].
  void compute(const Packing& packing, const float* weights) const;

  /// Floats from one mean to the next: a multiple of `kPanel`, padded with zeros.
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] float* keys(std::int64_t batch, std::int64_t head) const {
    return data_ + (batch * heads_ + head) * head_stride_;
  }
  [[nodiscard]] float* variances(std::int64_t batch, std::int64_t head) const {
    return keys(batch, head) + blocks_ * width_;
  }
  [[nodiscard]] float* values(std::int64_t batch, std::int64_t head) const {
    return variances(batch, head) + width_;
  }
  /// `keys(0, 0)` or `values(0, 0)` as a tensor with a token for each block.
  [[nodiscard]] detail::View view(float* first) const;

 private:
  /// Rounds the mean keys, which are still in fp32. See `Sparsity::centred`.
  void centre_keys(const Packing& packing, std::int64_t batch, std::int64_t head) const;
  void write_variances(const Packing& packing, std::int64_t batch, std::int64_t head) const;

  float* data_;
  std::int64_t batch_, heads_, blocks_;
  int width_;
  bool has_values_;
  std::int64_t head_stride_;
};

/// The mean of a tile's queries, padded with zeros, and rounded to `dtype`.
Row mean_query(const TileJob& job, DType dtype);

}  // namespace fovea::cpu

// Which key blocks a tile of queries visits.
#pragma once

#include <concepts>

#include "cpu/attend/query_tile.hpp"

namespace fovea::cpu {

/// Within each block of a walk, its biases, causality, a window and a dense mask decide which keys
/// count.
template <class W>
concept KeyWalk = requires(const W walk, int step) {
  { walk.steps() } -> std::same_as<int>;
  { walk.block(step) } -> std::same_as<int>;
  { walk.biases(step) } -> std::same_as<const Biases&>;
};

/// The first `count` keys of a step, in a buffer with the job's storage.
template <KeyWalk Walk>
KeyBlock block_of(const TileJob& job, const void* prepared, const Walk& walk, int step,
                  ScoreRow* scores, int count) {
  const KvStorage& storage = job.storage;
  const int index = walk.block(step);
  const int next = walk.block(std::min(step + 1, walk.steps() - 1));
  const std::size_t start = storage.block_at(job.share(), job.kv_head, index);
  return {
      .keys = &object_at<std::byte>(prepared, start),
      .key_scales = job.problem.kv.quantized
                        ? &object_at<float>(prepared, start + storage.key_scales)
                        : nullptr,
      .values = &object_at<std::byte>(prepared, start + storage.values),
      .scores = scores,
      .count = count,
      .ahead = (next - index) * static_cast<std::ptrdiff_t>(storage.block_bytes),
  };
}

/// The blocks from the first key that the tile can see to the last: dense, causal and windowed
/// attention.
class RangeWalk {
 public:
  /// It starts at a multiple of `alignment` keys.
  explicit RangeWalk(const TileJob& job, int alignment = kBlock)
      : biases_(job.biases()),
        first_(clamped(job, job.horizon()) / alignment * alignment / kBlock),
        steps_(detail::ceil_div(clamped(job, job.diagonal() + job.count), kBlock) - first_) {}

  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] int block(int step) const { return first_ + step; }
  [[nodiscard]] const Biases& biases(int step) const { return biases_[first_ + step]; }

 private:
  static int clamped(const TileJob& job, std::int64_t key) {
    return static_cast<int>(std::clamp<std::int64_t>(key, 0, job.length()));
  }

  const Biases* biases_;
  int first_, steps_;
};

/// The blocks of a route, which has a flag for each `Sparsity::key_block_size` keys.
class RouteWalk {
 public:
  /// `list` has room for every block of keys.
  RouteWalk(const TileJob& job, std::span<const std::uint8_t> route, int* list)
      : biases_(job.biases()), list_(list) {
    const int group = job.problem.sparse.key_block_size / kBlock;
    for (int first = 0; const std::uint8_t exact : route) {
      const auto end =
          static_cast<int>(std::min<std::int64_t>(first + group, job.storage.key_blocks));
      for (int block = first; exact != 0 && block < end; ++block) list[steps_++] = block;
      first = end;
    }
  }

  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] int block(int step) const { return list_[step]; }
  [[nodiscard]] const Biases& biases(int step) const { return biases_[list_[step]]; }

 private:
  const Biases* biases_;
  const int* list_;
  int steps_ = 0;
};

/// The blocks of proxies, with those dropped whose keys the route visits.
class ProxyWalk {
 public:
  /// `all` has the biases of every block of proxies, and `biases` has room for as many.
  ProxyWalk(const TileJob& job, std::span<const std::uint8_t> route, const Biases* all,
            Biases* biases)
      : biases_(biases),
        first_(static_cast<int>(job.storage.key_blocks)),
        steps_(static_cast<int>(job.storage.blocks) - first_) {
    std::copy_n(all, steps_, biases);
    for (int proxy = 0; proxy < job.storage.proxies; ++proxy) {
      if (route[proxy] != 0) biases[proxy / kBlock][proxy % kBlock] = -kInfinity;
    }
  }

  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] int block(int step) const { return first_ + step; }
  [[nodiscard]] const Biases& biases(int step) const { return biases_[step]; }

 private:
  const Biases* biases_;
  int first_, steps_;
};

}  // namespace fovea::cpu

// A warp's matrix products, from mma.sync. Their results lie as `fragment.cuh` describes.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/copy.cuh"

namespace fovea::cuda::sm80 {

// How a block of 64 rows lies in shared memory. `start` is where a row's 16-byte unit 0 or 1 lies,
// and `step` moves on from there by 16 rows and by two units at a time.

template <int RowBytes>
struct Swizzled {
  static constexpr int kRowBytes = RowBytes;
  static FOVEA_INLINE unsigned start(int row, int unit) {
    return row * 128 + (unit ^ row) % 8 * 16;
  }
  static FOVEA_INLINE unsigned step(unsigned address, int rows, int units) {
    return (address ^ units % 4 * 32) + (units / 4 * kBlock + rows * 16) * 128;
  }
};

template <int RowBytes>
struct CoreMatrices {
  static constexpr int kRowBytes = RowBytes;
  static FOVEA_INLINE unsigned start(int row, int unit) {
    return core_matrix_offset(row, unit, RowBytes);
  }
  static FOVEA_INLINE unsigned step(unsigned address, int rows, int units) {
    return address + core_matrix_offset(16 * rows, 2 * units, RowBytes);
  }
};

/// Finds, or `Adds` to, the scores of the warp's 16 rows in each of `Parts` blocks of queries.
/// Their sums begin at `start`.
template <class T, class Layout, bool Adds = false, int Parts, int N, class Sum>
FOVEA_INLINE void multiply_keys(Sum (&scores)[Parts][N], const void* queries, const void* keys,
                                Sum start = 0) {
  constexpr int kBlockBytes = kBlock * Layout::kRowBytes;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const unsigned q = shared_address(queries) + Layout::start(warp * 16 + lane() % 16, lane() / 16);
  const unsigned k =
      shared_address(keys) + Layout::start(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
#pragma unroll
  for (int i = 0; i < (Adds ? 0 : Parts * N); ++i) scores[i / N][i % N] = start;
#pragma unroll
  for (int units = 0; units < Layout::kRowBytes / 32; ++units) {
    Matrices a[Parts];
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      a[part] = Matrices::load(Layout::step(q, 0, units) + part * kBlockBytes);
    }
#pragma unroll
    for (int rows = 0; rows < N / 8; ++rows) {
      const auto b = Matrices::load(Layout::step(k, rows % 4, units) + rows / 4 * kBlockBytes);
#pragma unroll
      for (int i = 0; i < 2 * Parts; ++i) {
        mma<T>(scores[i / 2] + 8 * rows + i % 2 * 4, a[i / 2].of, b.of + i % 2 * 2);
      }
    }
  }
}

/// Adds 16-bit weights times swizzled values to `out(part)`.
template <class T, int Channels, int Parts, int N, class Out>
FOVEA_INLINE void multiply_values(const std::uint32_t (&weights)[Parts][N], const void* values,
                                  Out out) {
  using Layout = Swizzled<2 * Channels>;
  const unsigned v = shared_address(values) + Layout::start(lane() % 16, lane() / 16);
#pragma unroll
  for (int rows = 0; rows < N / 4; ++rows) {
#pragma unroll
    for (int units = 0; units < Channels / 16; ++units) {
      const auto b = Matrices::load_transposed(Layout::step(v, rows % 4, units) +
                                               rows / 4 * kBlock * Layout::kRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * Parts; ++i) {
        mma<T>(out(i / 2) + 8 * units + i % 2 * 4, weights[i / 2] + 4 * rows, b.of + i % 2 * 2);
      }
    }
  }
}

/// The same in fp16 accumulators. It gives `take(part, group, sums)` those of each 8 channels.
template <int Channels, int Parts, int N, class Take>
FOVEA_INLINE void multiply_values_in_halves(const std::uint32_t (&weights)[Parts][N],
                                            const void* values, Take take) {
  static_assert(N == kBlock / 4);
  using Layout = Swizzled<2 * Channels>;
  const unsigned v = shared_address(values) + Layout::start(lane() % 16, lane() / 16);
#pragma unroll
  for (int units = 0; units < Channels / 16; ++units) {
    HalfSums sums[2 * Parts] = {};
#pragma unroll
    for (int rows = 0; rows < N / 4; ++rows) {
      const auto b = Matrices::load_transposed(Layout::step(v, rows, units));
#pragma unroll
      for (int i = 0; i < 2 * Parts; ++i) {
        sums[i].template add<__half>(weights[i / 2] + 4 * rows, b.of + i % 2 * 2);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * Parts; ++i) take(i / 2, 2 * units + i % 2, sums[i]);
  }
}

/// Of this thread's own columns.
FOVEA_INLINE PerRow row_sums(const float (&weights)[kPerBlock]) {
  PerRow sums{};
#pragma unroll
  for (int i = 0; i < kPerBlock; ++i) sums[row_of(i)] += weights[i];
  return sums;
}

/// The power of two in units of which a step's weights, whose sum is `total`, add up to less than
/// `most`. That bounds every sum of their product.
FOVEA_INLINE float unit_to_fit(float total, float most) {
  return power_of_two_below(total) * (2 / most);
}

}  // namespace fovea::cuda::sm80

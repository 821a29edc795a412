// A thread's share of a matrix that the tensor cores produce.
//
// A warp holds 16 rows. Lane l has rows l / 4 and l / 4 + 8, and of every 8 columns the two from
// 2 * (l % 4). Its values run: row 0's pair, row 1's pair, then the same for the next 8 columns.
#pragma once

#include "cuda/device.cuh"

namespace fovea::cuda {

/// Values that a thread holds of one block of keys.
constexpr int kPerBlock = kBlock / 2;

/// Which of the thread's two rows value `i` lies in.
FOVEA_INLINE constexpr int row_of(int i) { return i / 2 % 2; }

/// Which of the thread's own columns value `i` lies in, counting only those.
FOVEA_INLINE constexpr int own_column_of(int i) { return i / 4 * 2 + i % 2; }

/// The value that lies in the thread's `row` and own `column`.
FOVEA_INLINE constexpr int value_at(int row, int column) {
  return column / 2 * 4 + row * 2 + column % 2;
}

/// The thread's index, read anew each time. Otherwise all that a rare path derives from it is
/// worked out before the loop, and holds registers throughout.
FOVEA_INLINE unsigned thread_index() {
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// A thread's own `column` is the matrix column `first_column() + column_offset(column)`.
FOVEA_INLINE int first_column() { return static_cast<int>(thread_index() % 4 * 2); }
FOVEA_INLINE constexpr int column_offset(int column) { return column / 2 * 8 + column % 2; }

/// The thread's first row, counted from that of the thread block's first warp.
FOVEA_INLINE int first_row() {
  const unsigned index = thread_index();
  return static_cast<int>(index / kWarp * 16 + index % kWarp / 4);
}

/// Which of the tile's query blocks that row lies in.
FOVEA_INLINE int own_block() { return static_cast<int>(thread_index() / (kBlock / 16 * kWarp)); }

/// One number for each of the thread's two rows.
struct PerRow {
  float of[2];

  FOVEA_INLINE float& operator[](int row) { return of[row]; }
  FOVEA_INLINE float operator[](int row) const { return of[row]; }
};

}  // namespace fovea::cuda

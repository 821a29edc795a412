// What masks do to a thread's scores. The key in a thread's own `column` of a block is
// `Order::first() + Order::offset(column)`.
#pragma once

#include "cuda/attend/fragment.cuh"
#include "cuda/attend/key_walk.hpp"
#include "cuda/attend/softmax.cuh"
#include "cuda/loop.hpp"

namespace fovea::cuda {

/// Keys in the order of their tokens.
struct TokenOrder {
  static FOVEA_INLINE int first() { return first_column(); }
  static FOVEA_INLINE constexpr int offset(int column) { return column_offset(column); }
};

/// Keys in the order of `key_row`.
struct PreparedOrder {
  static FOVEA_INLINE int first() { return first_column() * 8; }
  static FOVEA_INLINE constexpr int offset(int column) { return column; }
};

/// Calls `use(score, number)` with each score of one block and its key's entry of `per_key`, an
/// array in shared memory.
template <class Order, class Use>
FOVEA_INLINE void each_with_key(float* scores, const float* per_key, Use use) {
  per_key += Order::first();
#pragma unroll
  for (int column = 0; column < kPerBlock / 2; column += 2) {
    const float2 pair = *reinterpret_cast<const float2*>(per_key + Order::offset(column));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      use(scores[value_at(row, column)], pair.x);
      use(scores[value_at(row, column + 1)], pair.y);
    }
  }
}

/// Not a plain sum: a dropped key's score may be NaN.
FOVEA_INLINE void add_bias(float& score, float bias) {
  score = bias == -INFINITY ? bias : score + bias;
}

/// Hides the proxies of the blocks that the thread's route has visited.
template <class Order, int Blocks>
FOVEA_INLINE void hide(float (&scores)[Blocks * kPerBlock], const HiddenProxies* hidden) {
  const int sharer = own_block();
  const int first = Order::first();
#pragma unroll
  for (int i = 0; i < Blocks * kPerBlock; ++i) {
    const std::uint64_t bits = hidden[i / kPerBlock].from[sharer] >> first;
    if ((bits >> Order::offset(own_column_of(i % kPerBlock)) & 1) != 0) scores[i] = -INFINITY;
  }
}

/// Hides the keys outside each row's range. The thread block's first warp starts at the tile's
/// `row`.
template <class Order, int Blocks>
FOVEA_INLINE void cut(float (&scores)[Blocks * kPerBlock], const Step<Blocks>& step, int row) {
  const int diagonal = step.diagonal + row + first_row();
  const int first = Order::first();
#pragma unroll
  for (int i = 0; i < Blocks * kPerBlock; ++i) {
    const int end = min(step.end, diagonal + 8 * row_of(i));
    const int room = end - step.blocks[i / kPerBlock] * kBlock - first;
    if (Order::offset(own_column_of(i % kPerBlock)) >= room) scores[i] = -INFINITY;
  }
  if ((step.flags & kLateStart) == 0) return;
  const int start = step.hidden + row + first_row() - first;
#pragma unroll
  for (int i = 0; i < Blocks * kPerBlock; ++i) {
    const int key = i / kPerBlock * kBlock + Order::offset(own_column_of(i % kPerBlock));
    if (key - 8 * row_of(i) < start) scores[i] = -INFINITY;
  }
}

struct ModifierParams {
  Keys keys;
  detail::MaskView mask;
  /// In log2 units, or 0; and its reciprocal.
  float softcap, inverse_softcap;
  /// Skip-softmax: its factor and, if not null, [head][query block][key block] to mark its visits.
  float skip_factor;
  std::uint8_t* visited;
  int heads, query_blocks, tile_heads;
};

inline ModifierParams modifier_params(const LoopInput& in) {
  const detail::Problem& problem = in.problem;
  // Within these limits, the cap and its reciprocal are both finite.
  const float softcap = std::clamp(problem.softcap, 0x1p-120F, 0x1p120F) * detail::kLog2E;
  return {.keys = in.kv.keys,
          .mask = in.args.dense_mask,
          .softcap = problem.softcap != 0 ? softcap : 0,
          .inverse_softcap = 1 / softcap,
          .skip_factor = problem.sparse.skip_factor,
          .visited = in.visited,
          .heads = static_cast<int>(problem.q.heads),
          .query_blocks = ceil_div(static_cast<int>(problem.q.tokens), kBlock),
          .tile_heads = in.division.tile_heads};
}

/// A modifier may also leave a step out, once it has seen each row's peak.
struct NeverSkips {
  /// Of static shared memory.
  static constexpr int kSharedBytes = 0;
  static constexpr bool kSkips = false;

  template <int Blocks>
  static FOVEA_INLINE bool skips(const PerRow& /*peak*/, const Step<Blocks>& /*step*/) {
    return false;
  }
};

/// The score modifier of the tuned kernels.
struct Unmodified : NeverSkips {
  static constexpr bool kActive = false;
  static FOVEA_INLINE constexpr bool changes(unsigned /*flags*/) { return false; }

  FOVEA_INLINE Unmodified(const ModifierParams& /*p*/, const Tile& /*tile*/) {}
};

/// Applies a softcap, then a mask of any shape, read straight from the caller's tensor.
class General : public NeverSkips {
 public:
  static constexpr bool kActive = true;

  FOVEA_INLINE General(const ModifierParams& p, const Tile& tile) : p_(p) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = tile.first_row + min(first_row() + 8 * row, tile.rows - 1);
      rows_[row] = tile.batch * p.mask.batch_stride + tile.head * p.mask.head_stride +
                   query * p.mask.query_stride;
    }
  }

  /// Whether `apply` has anything to do in a step with these flags.
  [[nodiscard]] FOVEA_INLINE bool changes(unsigned flags) const {
    return p_.softcap != 0 || (flags & kMarked) != 0;
  }

  [[nodiscard]] FOVEA_INLINE int shift() const {
    return row_shift(p_.tile_heads, static_cast<int>(thread_index() / kWarp));
  }

  template <class Order, int Blocks>
  FOVEA_INLINE void apply(float (&scores)[Blocks * kPerBlock], const Step<Blocks>& step) const {
    if (p_.softcap != 0) {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(p_.softcap, tanhf(score * p_.inverse_softcap));
    }
    if ((step.flags & kMarked) == 0) return;
    const int first = Order::first();
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      float* of_block = scores + block * kPerBlock;
      const int start = step.blocks[block] * kBlock;
      const auto add = [&]<class T>(T) {
        const T* mask = static_cast<const T*>(p_.mask.data);
        if (p_.mask.key_stride == 1 && start + kBlock <= p_.keys.tokens) {
          add_biases<Order>(of_block, mask + start + first, [](int key) { return key; });
        } else {
          add_biases<Order>(of_block, mask, [&](int key) {
            return min(start + first + key, p_.keys.tokens - 1) * p_.mask.key_stride;
          });
        }
      };
      if (p_.mask.dtype == DType::kBool) {
        add(std::uint8_t{});
      } else {
        with_float_type(p_.mask.dtype, add);
      }
    }
  }

 private:
  template <class Order, class T, class Index>
  FOVEA_INLINE void add_biases(float* scores, const T* mask, Index index_of_key) const {
#pragma unroll
    for (int i = 0; i < kPerBlock; ++i) {
      const T value = mask[rows_[row_of(i)] + index_of_key(Order::offset(own_column_of(i)))];
      if constexpr (std::is_integral_v<T>) {
        if (value == 0) scores[i] = -INFINITY;
      } else {
        add_bias(scores[i], detail::mask_bias(static_cast<float>(value)));
      }
    }
  }

  const ModifierParams& p_;
  std::int64_t rows_[2];
};

/// Applies every mask to `scores * factors`, which stays the way to read them, and returns each
/// row's peak. A `plain` step has no mask flags and no negative factor.
template <class Order, class Modifier, int Blocks, int Sharers>
FOVEA_INLINE PerRow modify(float (&scores)[Blocks * kPerBlock], PerRow (&factors)[Blocks],
                           bool plain, const Notes<Blocks, Sharers>& notes,
                           const Modifier& modifier, int first_row = 0) {
  const auto apply_factors = [&] {
#pragma unroll
    for (int i = 0; i < Blocks * kPerBlock; ++i) {
      // Never fused into a later sum, which would then round differently from the row's peak.
      scores[i] = __fmul_rn(scores[i], factors[i / kPerBlock][row_of(i)]);
    }
#pragma unroll
    for (PerRow& factor : factors) factor = {1, 1};
  };
  const bool changes = Modifier::kActive && modifier.changes(notes.step.flags);
  if (changes || !plain) {
    apply_factors();
    const unsigned flags = notes.step.flags;
    if constexpr (Modifier::kActive) modifier.template apply<Order>(scores, notes.step);
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      if ((flags & (kDrops | kBiased)) == 0) continue;
      each_with_key<Order>(scores + block * kPerBlock, notes.bias + block * kBlock,
                           [](float& score, float bias) { add_bias(score, bias); });
    }
    if constexpr (Sharers > 0) {
      if ((flags & kProxies) != 0) hide<Order, Blocks>(scores, notes.hidden.data());
    }
    if ((flags & kCut) != 0) {
      if constexpr (Modifier::kActive) first_row -= modifier.shift();
      cut<Order>(scores, notes.step, first_row);
    }
  }
  const PerRow peak = peak_of(scores, factors);
  if (!changes && is_huge(peak)) apply_factors();
  return peak;
}

}  // namespace fovea::cuda

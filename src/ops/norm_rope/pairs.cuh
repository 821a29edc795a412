// How the kernels of QK-norm and RoPE share out a token: a thread has eight pairs of one head's
// channels, and a thread block has as many heads as fit.
#pragma once

#include <algorithm>
#include <bit>

#include "core/engine.hpp"
#include "cuda/device.cuh"
#include "cuda/prepared.hpp"

namespace fovea::cuda::rope {

constexpr int kMostThreads = 512;
constexpr int kRun = 8;

/// The channels of one token and head that are loaded together.
template <class T>
struct alignas(16) Run {
  T at[kRun];
};

/// Where a run lies in its head. It has `count` channels from `first` on, and zeros after them.
/// After `before_gap` channels it skips `gap`, which only a run that is not vectorized may do.
struct Channels {
  int first, count;
  int before_gap = kRun, gap = 0;

  [[nodiscard]] FOVEA_INLINE int step(int i) const { return i < before_gap ? i : i + gap; }
};

/// A tensor of any floating-point type and strides, read and written in runs of floats.
class Runs {
 public:
  /// With `whole_runs`, every run is full, has no gap, and starts at a multiple of its length.
  Runs(const View& view, bool whole_runs)
      : view_(view), vectorized_(whole_runs && is_vectorized(view, kRun, 16)) {}

  [[nodiscard]] FOVEA_INLINE bool exist() const { return view_.data != nullptr; }

  [[nodiscard]] FOVEA_INLINE Run<float> load(int3 row, Channels channels) const {
    return with_float_type(view_.dtype, [&]<class T>(T) {
      const T* from = address<T>(row, channels.first);
      if (vectorized_) {
        const Run<T> run = *reinterpret_cast<const Run<T>*>(from);
        return make<float>([&](int i) { return run.at[i]; });
      }
      return make<float>([&](int i) {
        return i < channels.count ? from[channels.step(i) * view_.channel_stride] : T{};
      });
    });
  }

  FOVEA_INLINE void store(int3 row, Channels channels, const Run<float>& run) const {
    with_float_type(view_.dtype, [&]<class T>(T) {
      T* to = address<T>(row, channels.first);
      const Run<T> rounded = make<T>([&](int i) { return run.at[i]; });
      if (vectorized_) {
        *reinterpret_cast<Run<T>*>(to) = rounded;
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (i < channels.count) to[channels.step(i) * view_.channel_stride] = rounded.at[i];
        }
      }
    });
  }

  FOVEA_INLINE void prefetch(int3 row, Channels channels) const {
    if (!exist() || channels.count <= 0) return;
    const std::int64_t element = offset(row, channels.first);
    prefetch_far(static_cast<const char*>(view_.data) +
                 element * detail::element_bytes(view_.dtype));
  }

 private:
  template <class T, class Element>
  static FOVEA_INLINE Run<T> make(Element element) {
    Run<T> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = static_cast<T>(element(i));
    return run;
  }

  [[nodiscard]] FOVEA_INLINE std::int64_t offset(int3 row, int channel) const {
    return view_.offset(row.x, row.y, row.z) + channel * view_.channel_stride;
  }

  template <class T>
  [[nodiscard]] FOVEA_INLINE T* address(int3 row, int channel) const {
    return static_cast<T*>(view_.data) + offset(row, channel);
  }

  View view_;
  bool vectorized_;
};

struct Params {
  explicit Params(const detail::NormRopeArgs& args)
      : whole_runs(args.shape.head_dim % (2 * kRun) == 0 &&
                   (args.angles % kRun == 0 || !args.split_pairs)),
        x(args.x, whole_runs),
        out(args.out, whole_runs),
        weight(args.weight, whole_runs),
        cos(args.cos, args.angles % kRun == 0),
        sin(args.sin, args.angles % kRun == 0),
        all_tokens(args.shape.batch * args.shape.tokens),
        tokens(static_cast<int>(args.shape.tokens)),
        heads(static_cast<int>(args.shape.heads)),
        head_dim(static_cast<int>(args.shape.head_dim)),
        angles(args.angles),
        head_threads(
            static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(head_dim, 2 * kRun))))),
        eps(args.eps),
        across_heads(args.across_heads) {}

  /// Of a thread block.
  [[nodiscard]] int threads() const {
    const auto wanted =
        std::clamp<std::int64_t>(std::int64_t{heads} * head_threads, 1, kMostThreads);
    return detail::round_up(static_cast<int>(wanted), kWarp);
  }

  /// The batch entry and the token of one of `all_tokens`.
  [[nodiscard]] FOVEA_INLINE int2 token(std::int64_t index) const {
    return {static_cast<int>(index / tokens), static_cast<int>(index % tokens)};
  }

  /// Holds for every tensor that has a head's channels.
  bool whole_runs;
  Runs x, out, weight, cos, sin;
  std::int64_t all_tokens;
  int tokens, heads, head_dim, angles;
  /// The threads of a head: a power of two, of which the last may have no channels.
  int head_threads;
  float eps;
  bool across_heads;
};

/// Sums over each `lanes` neighbouring lanes.
FOVEA_INLINE float sum_over(int lanes, float value) {
  for (int bit = lanes / 2; bit > 0; bit /= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

FOVEA_INLINE float2 sum_over(int lanes, float2 values) {
  return {sum_over(lanes, values.x), sum_over(lanes, values.y)};
}

template <class Sum>
FOVEA_INLINE Sum block_sum(Sum value) {
  __shared__ Sum of_warps[kMostThreads / kWarp];
  value = sum_over(kWarp, value);
  __syncthreads();
  if (lane() == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return sum_over(kWarp, lane() < blockDim.x / kWarp ? of_warps[lane()] : Sum{});
}

/// A number for each of a thread's channels, and zeros for those that it lacks.
struct Values {
  static constexpr int kCount = 2 * kRun;

  FOVEA_INLINE float& operator[](int i) { return runs[i / kRun].at[i % kRun]; }
  FOVEA_INLINE float operator[](int i) const { return runs[i / kRun].at[i % kRun]; }

  [[nodiscard]] FOVEA_INLINE float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf((*this)[i], (*this)[i], sum);
    return sum;
  }

  Run<float> runs[2]{};
};

/// Hides that a value is the same in each round of a loop. The compiler would otherwise keep the
/// offset of every channel that is not vectorized, and spill.
FOVEA_INLINE int fresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

enum class Turn : std::uint8_t { kForth, kBack };

/// Where a thread's channels lie, in two runs. A thread that has none touches no memory. Only
/// `General` takes tables that turn part of a head, which costs a few percent.
template <bool Split, bool General = true>
class Pairs {
 public:
  /// The thread block has the heads from `first_head` on.
  FOVEA_INLINE Pairs(const Params& p, int2 token, int first_head)
      : p_(p),
        row_{token.x, token.y, first_head + static_cast<int>(threadIdx.x) / p.head_threads},
        first_pair_(static_cast<int>(threadIdx.x & (p.head_threads - 1)) * kRun) {
    if (General) first_pair_ = fresh(first_pair_);
  }

  [[nodiscard]] FOVEA_INLINE bool exist() const { return row_.z < p_.heads && pairs() > 0; }

  [[nodiscard]] FOVEA_INLINE Values load(const Runs& from) const {
    if (!exist()) return {};
    return {{from.load(row_, channels(0)), from.load(row_, channels(1))}};
  }

  FOVEA_INLINE void store(const Runs& to, const Values& values) const {
    if (!exist()) return;
#pragma unroll
    for (int run = 0; run < 2; ++run) to.store(row_, channels(run), values.runs[run]);
  }

  /// Does nothing without tables.
  FOVEA_INLINE void rotate(Values& values, Turn turn) const {
    if (!p_.cos.exist() || !exist() || angles() <= 0) return;
    const Run<float> cos = p_.cos.load(row_, {first_pair_, angles()});
    const Run<float> sin = p_.sin.load(row_, {first_pair_, angles()});
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (General && i >= angles()) continue;
      const float sine = turn == Turn::kForth ? sin.at[i] : -sin.at[i];
      float& a = values[Split ? i : 2 * i];
      float& b = values[Split ? i + kRun : 2 * i + 1];
      const float first = a * cos.at[i] - b * sine;
      b = a * sine + b * cos.at[i];
      a = first;
    }
  }

  /// Starts to fetch the tables, and these tensors, into the L2 cache.
  FOVEA_INLINE void prefetch(const Runs& one, const Runs& other) const {
    if (!exist()) return;
#pragma unroll
    for (int run = 0; run < (Split ? 2 : 1); ++run) {
      one.prefetch(row_, channels(run));
      other.prefetch(row_, channels(run));
    }
    p_.cos.prefetch(row_, {first_pair_, angles()});
    p_.sin.prefetch(row_, {first_pair_, angles()});
  }

 private:
  /// How many there are from this thread's first to the head's last.
  [[nodiscard]] FOVEA_INLINE int pairs() const { return p_.head_dim / 2 - first_pair_; }
  /// How many of those are turned.
  [[nodiscard]] FOVEA_INLINE int angles() const {
    return General ? p_.angles - first_pair_ : pairs();
  }

  /// With R angles, the split pair i is (i, i + R) if it is turned, and (i + R, i + D/2) if not.
  [[nodiscard]] FOVEA_INLINE Channels channels(int run) const {
    if (!Split) return {2 * first_pair_ + run * kRun, 2 * pairs() - run * kRun};
    if (!General) return {first_pair_ + run * (p_.head_dim / 2), pairs()};
    const int turned = run == 0 ? 0 : p_.angles;
    const int kept = run == 0 ? p_.angles : p_.head_dim / 2;
    if (angles() <= 0) return {first_pair_ + kept, pairs()};
    return {first_pair_ + turned, pairs(), angles(), kept - turned};
  }

  const Params& p_;
  int3 row_;
  int first_pair_;
};

}  // namespace fovea::cuda::rope

// QK-norm and RoPE, a token to a thread block. A thread has eight pairs of one head's channels.
#include <algorithm>
#include <bit>

#include "cuda/device.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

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

 private:
  template <class T, class Element>
  static FOVEA_INLINE Run<T> make(Element element) {
    Run<T> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = static_cast<T>(element(i));
    return run;
  }

  template <class T>
  [[nodiscard]] FOVEA_INLINE T* address(int3 row, int channel) const {
    return static_cast<T*>(view_.data) + view_.offset(row.x, row.y, row.z) +
           channel * view_.channel_stride;
  }

  View view_;
  bool vectorized_;
};

struct Params {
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

FOVEA_INLINE float block_sum(float value) {
  __shared__ float of_warps[kMostThreads / kWarp];
  value = sum_over(kWarp, value);
  __syncthreads();
  if (lane() == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return sum_over(kWarp, lane() < blockDim.x / kWarp ? of_warps[lane()] : 0);
}

/// A thread's channels of one head, in two runs. A thread that has none holds zeros.
template <bool Split>
class Pairs {
 public:
  /// `row` is a batch entry, a token and a head.
  FOVEA_INLINE Pairs(const Params& p, int3 row)
      : p_(p), row_(row), first_pair_(static_cast<int>(threadIdx.x & (p.head_threads - 1)) * kRun) {
    if (!exist()) return;
#pragma unroll
    for (int run = 0; run < 2; ++run) runs_[run] = p.x.load(row, channels(run));
  }

  [[nodiscard]] FOVEA_INLINE bool exist() const { return row_.z < p_.heads && pairs() > 0; }

  [[nodiscard]] FOVEA_INLINE float squares() const {
    float sum = 0;
#pragma unroll
    for (const Run<float>& run : runs_) {
#pragma unroll
      for (const float x : run.at) sum = fmaf(x, x, sum);
    }
    return sum;
  }

  FOVEA_INLINE void weigh(float factor) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const Run<float> weights = p_.weight.load(row_, channels(run));
#pragma unroll
      for (int i = 0; i < kRun; ++i) runs_[run].at[i] *= factor * weights.at[i];
    }
  }

  FOVEA_INLINE void rotate() {
    if (angles() <= 0) return;
    const Run<float> cos = p_.cos.load(row_, {first_pair_, angles()});
    const Run<float> sin = p_.sin.load(row_, {first_pair_, angles()});
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i >= angles()) continue;
      float& a = at(Split ? i : 2 * i);
      float& b = at(Split ? i + kRun : 2 * i + 1);
      const float first = a * cos.at[i] - b * sin.at[i];
      b = a * sin.at[i] + b * cos.at[i];
      a = first;
    }
  }

  FOVEA_INLINE void store() const {
#pragma unroll
    for (int run = 0; run < 2; ++run) p_.out.store(row_, channels(run), runs_[run]);
  }

 private:
  FOVEA_INLINE float& at(int i) { return runs_[i / kRun].at[i % kRun]; }
  /// How many there are from this thread's first to the head's last.
  [[nodiscard]] FOVEA_INLINE int pairs() const { return p_.head_dim / 2 - first_pair_; }
  /// How many of those are turned.
  [[nodiscard]] FOVEA_INLINE int angles() const { return p_.angles - first_pair_; }

  /// With R angles, the split pair i is (i, i + R) if it is turned, and (i + R, i + D/2) if not.
  [[nodiscard]] FOVEA_INLINE Channels channels(int run) const {
    if (!Split) return {2 * first_pair_ + run * kRun, 2 * pairs() - run * kRun};
    const int turned = run == 0 ? 0 : p_.angles;
    const int kept = run == 0 ? p_.angles : p_.head_dim / 2;
    if (angles() <= 0) return {first_pair_ + kept, pairs()};
    return {first_pair_ + turned, pairs(), angles(), kept - turned};
  }

  const Params& p_;
  int3 row_;
  int first_pair_;
  Run<float> runs_[2]{};
};

template <bool Split>
FOVEA_INLINE void transform_token(const Params& p, int batch, int token) {
  const int heads_at_once = static_cast<int>(blockDim.x) / p.head_threads;
  const int own_head = static_cast<int>(threadIdx.x) / p.head_threads;
  const auto load = [&](int first) { return Pairs<Split>(p, {batch, token, first + own_head}); };

  float of_token = 0;
  if (p.across_heads) {
    // The second pass finds the token in the L1 cache.
#pragma unroll 1
    for (int first = 0; first < p.heads; first += heads_at_once) of_token += load(first).squares();
    of_token = block_sum(of_token) / static_cast<float>(p.heads);
  }
#pragma unroll 1
  for (int first = 0; first < p.heads; first += heads_at_once) {
    Pairs<Split> pairs = load(first);
    const float squares = p.across_heads ? of_token : sum_over(p.head_threads, pairs.squares());
    if (!pairs.exist()) continue;
    if (p.weight.exist()) pairs.weigh(rsqrtf(squares / static_cast<float>(p.head_dim) + p.eps));
    if (p.cos.exist()) pairs.rotate();
    pairs.store();
  }
}

template <bool Split>
__global__ void __launch_bounds__(kMostThreads, 2)
    norm_rope_kernel(const __grid_constant__ Params p) {
  for (std::int64_t index = blockIdx.x; index < p.all_tokens; index += gridDim.x) {
    transform_token<Split>(p, static_cast<int>(index / p.tokens),
                           static_cast<int>(index % p.tokens));
  }
}

}  // namespace

void norm_rope(const detail::NormRopeArgs& args, cudaStream_t stream) {
  constexpr std::int64_t kMostBlocks = 1 << 30;
  const detail::Shape& shape = args.shape;
  const auto head_threads = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(ceil_div<std::int64_t>(shape.head_dim, 2 * kRun))));
  const bool whole_angles = args.angles % kRun == 0;
  const bool whole_channels =
      shape.head_dim % (2 * kRun) == 0 && (whole_angles || !args.split_pairs);
  const Params params{.x = Runs(args.x, whole_channels),
                      .out = Runs(args.out, whole_channels),
                      .weight = Runs(args.weight, whole_channels),
                      .cos = Runs(args.cos, whole_angles),
                      .sin = Runs(args.sin, whole_angles),
                      .all_tokens = shape.batch * shape.tokens,
                      .tokens = static_cast<int>(shape.tokens),
                      .heads = static_cast<int>(shape.heads),
                      .head_dim = static_cast<int>(shape.head_dim),
                      .angles = args.angles,
                      .head_threads = head_threads,
                      .eps = args.eps,
                      .across_heads = args.across_heads};
  const auto threads =
      static_cast<int>(std::min<std::int64_t>(shape.heads * head_threads, kMostThreads));
  launch(args.split_pairs ? norm_rope_kernel<true> : norm_rope_kernel<false>,
         std::min(params.all_tokens, kMostBlocks), detail::round_up(threads, kWarp), 0, stream,
         params);
}

}  // namespace fovea::cuda

// The second pass over K and V: smooths, rotates and quantises them, a block to a thread block.
//
// Whatever the caller's memory holds, a dropped key is stored as a copy of another key of its
// block, with a value of zero. Beside E4M3 values its weight is zero too: it then raises no maximum
// and adds to no sum, so the loop need not mask it.
#include "core/fp8_values.hpp"
#include "cuda/prepare/key_bits.cuh"
#include "cuda/prepare/token.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

struct Params {
  Source k, v;
  Keys keys;
  QuantizedKv out;
  Shelf shelf;
  int heads;
  int k_block;
  QkFormat format;
  bool rotate;
};

/// Where this thread block's keys are stored, or one of the `slices` of their values.
FOVEA_INLINE std::int64_t stored_block(const Params& p, const GridPosition& at, int slices = 1,
                                       int slice = 0) {
  const bool shelved = p.shelf.exists();
  const int first = shelved ? p.shelf.firsts[at.batch] / kBlock : 0;
  return ((shelved ? at.head : at.flat_head) * slices + slice) * p.shelf.blocks + first + at.part;
}

/// The key of the block that is stored in place of `index`, or a negative number for none.
FOVEA_INLINE int stored_key(const KeyBits& bits, int index) {
  if (((bits.present >> index) & 1) != 0) return index;
  return __ffsll(static_cast<long long>(bits.counted)) - 1;
}

/// The first warp calls `small_values()`, after a barrier, for a bit to each key.
template <class T, int D, class SmallValues>
FOVEA_INLINE void quantize_keys(const Params& p, const GridPosition& at, const KeyBits& bits,
                                SmallValues small_values) {
  using Key = Token<T, D>;
  __shared__ float magnitudes[kBlock];
  const int index = Key::index();
  const bool present = ((bits.present >> index) & 1) != 0;
  const bool counted = ((bits.counted >> index) & 1) != 0;
  const bool writer = lane() % 4 == 0;

  const int read = stored_key(bits, index);
  Key key(p.k, at, read < 0 ? -1 : at.part * kBlock + read);
  key.subtract(p.out.key_mean + at.flat_head * D);
  if (p.rotate) key.rotate();
  const float own = key.magnitude();
  if (writer) magnitudes[index] = counted || !present ? own : 0;
  __syncthreads();
  const auto scale_of = [&](int token) {
    float most = 0;
    for (int i = lane() % 4; i < p.k_block; i += 4) {
      most = max_or_nan(most, magnitudes[(token & -p.k_block) + i]);
    }
    return Key::scale_for(over_quad(most, [](float a, float b) { return max_or_nan(a, b); }),
                          p.format);
  };

  const std::int64_t first_row = stored_block(p, at) * kBlock;
  key.store(p.out.k.blocks + first_row * D, key_row(index), scale_of(index), p.format);
  float listed = scale_of(key_of_scale(index, p.k_block));
  if (threadIdx.x < kWarp) {
    const std::uint64_t small = small_values();
    if (index < kBlock / 16 && ((small >> 16 * index) & 0xffff) != 0) listed = -listed;
  }
  if (writer) p.out.k.scales[first_row + index] = listed;
}

constexpr int kUnits = kBlock / 16;

/// The value product takes the weights as they lie in registers, so a row of V holds its tokens in
/// that order: byte `i` of its 16-byte `unit` is this token.
FOVEA_INLINE int value_token(int unit, int i) { return i / 4 * 16 + unit * 4 + i % 4; }

/// Gathers the bits of a unit's tokens, so that bit `i` is that of `value_token(unit, i)`.
FOVEA_INLINE unsigned unit_bits(std::uint64_t bits, int unit) {
  unsigned gathered = 0;
#pragma unroll
  for (int i = 0; i < 16; i += 4) gathered |= ((bits >> value_token(unit, i)) & 0xf) << i;
  return gathered;
}

/// Widens the low four bits to a mask of four bytes.
FOVEA_INLINE std::uint32_t byte_mask(unsigned bits) {
  return (((bits & 0xf) * 0x00204081) & 0x01010101) * 0xff;
}

/// Sums each of 16 numbers over the warp, halving their count at each exchange. Returns the sum of
/// number `lane() / 2`.
template <int Count>
FOVEA_INLINE float sum_each(const float (&numbers)[Count]) {
  if constexpr (Count == 1) {
    return numbers[0] + __shfl_xor_sync(kAllLanes, numbers[0], 1);
  } else {
    const bool upper = (lane() & Count) != 0;
    float halved[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float first = numbers[i];
      const float second = numbers[i + Count / 2];
      halved[i] =
          (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, Count);
    }
    return sum_each(halved);
  }
}

/// Each key's sum of `size_term`s, in a part from each of a unit's two warps.
using Sizes = float[2][kBlock];

/// A thread takes two channels of one unit's tokens, which transposes V without any exchange.
template <class T, int D>
FOVEA_INLINE void quantize_values(const Params& p, const GridPosition& at, const KeyBits& bits,
                                  Sizes& sizes) {
  constexpr int kSlice = slice_channels(D);
  constexpr std::uint32_t kOneByte = 0x38;
  const int unit = static_cast<int>(threadIdx.x) / (kTokenThreads / kUnits);
  const int pair = static_cast<int>(threadIdx.x) % (kTokenThreads / kUnits);
  const unsigned present = unit_bits(bits.present, unit);
  float own_sizes[16] = {};
  if (2 * pair < kSlice) {
#pragma unroll
    for (int slice = 0; slice < D / kSlice; ++slice) {
      const int channel = slice * kSlice + 2 * pair;
      const std::int64_t index = stored_block(p, at, D / kSlice, slice);
      std::uint8_t* block = p.out.v + index * value_block_bytes(D, PvFormat::kFp8);
      const auto store = [&](int row, auto word) {
        *reinterpret_cast<uint4*>(block + core_matrix_offset(row, unit, kBlock)) = {
            word(0), word(4), word(8), word(12)};
      };
      Channels<2> tokens[16];
      p.v.load(tokens, at.batch, at.head, [&](int i) {
        const int token = at.part * kBlock + value_token(unit, i);
        return int2{((present >> i) & 1) != 0 ? token : -1, channel};
      });
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const std::int64_t flat_channel = at.flat_head * D + channel + c;
        const ValueChannel terms = p.out.channels[flat_channel];
        const float inverse = __frcp_rn(terms.scale);
        const float* magnitudes = p.out.inverse_magnitudes;
        const float inverse_magnitude = magnitudes != nullptr ? magnitudes[flat_channel] : 0;
        const auto x = [&](int i) {
          const float value = tokens[i].get<T>(c);
          own_sizes[i] += detail::size_term(value, inverse_magnitude);
          return (value - terms.offset) * inverse;
        };
        store(2 * pair + c, [&](int i) {
          return pack_fp8(x(i), x(i + 1), x(i + 2), x(i + 3)) & byte_mask(present >> i);
        });
      }
      if (pair < kWeightRows) {
        const std::uint32_t bytes = (pair % 2 == 0 ? kOneByte : detail::kProbeByte) * 0x01010101;
        store(kSlice + pair, [&](int i) { return bytes & byte_mask(present >> i); });
      }
    }
  }
  const float size = sum_each(own_sizes);
  if (lane() % 2 == 0) sizes[pair / kWarp][value_token(unit, lane() / 2)] = size;
}

/// A thread takes 8 channels of several tokens. A padding key's may saturate, but has no weight.
template <class T, int D>
FOVEA_INLINE void scale_values(const Params& p, const GridPosition& at, const KeyBits& bits) {
  constexpr int kSlice = slice_channels(D);
  constexpr int kRows = kTokenThreads / (D / 8);
  const int channel = static_cast<int>(threadIdx.x) % (D / 8) * 8;
  const auto token = [](int i) { return static_cast<int>(threadIdx.x) / (D / 8) + i * kRows; };
  const auto present = [&](int i) { return ((bits.present >> token(i)) & 1) != 0; };
  Channels<8> rows[kBlock / kRows];
  p.v.load(rows, at.batch, at.head,
           [&](int i) { return int2{present(i) ? at.part * kBlock + token(i) : -1, channel}; });
#pragma unroll
  for (int c = 0; c < 8; c += 2) {
    const ValueChannel* terms = p.out.channels + at.flat_head * D + channel + c;
    const float2 offset{terms[0].offset, terms[1].offset};
    const float2 inverse{__frcp_rn(terms[0].scale), __frcp_rn(terms[1].scale)};
#pragma unroll
    for (Channels<8>& row : rows) {
      const float2 x = unpack_pair<T>(row.pairs[c / 2]);
      row.pairs[c / 2] =
          pack_finite_halves((x.x - offset.x) * inverse.x, (x.y - offset.y) * inverse.y);
    }
  }
  const std::int64_t block = stored_block(p, at, D / kSlice, channel / kSlice);
  auto* panel =
      reinterpret_cast<Channels<8>*>(p.out.v + block * value_block_bytes(D, PvFormat::k16Bit)) +
      channel % kSlice / 64 * kBlock * 8;
#pragma unroll
  for (int i = 0; i < kBlock / kRows; ++i) {
    const int row = key_row(token(i));
    panel[row * 8 + (channel / 8 ^ row) % 8] = present(i) ? rows[i] : Channels<8>{};
  }
}

template <class T, int D, PvFormat Pv>
__global__ void __launch_bounds__(kTokenThreads) quantize_kv_kernel(const Params p) {
  // Backwards, because what the first pass read last is still in the L2 cache.
  GridPosition at(gridDim.x - 1 - blockIdx.x, p.shelf.blocks, p.heads);
  if (p.shelf.exists()) {
    at.find_request(p.shelf, p.heads);
    if (at.part * kBlock >= detail::round_up(p.keys.span(at.batch).end, Shelf::kStepKeys)) return;
  }
  const KeyBits bits(p.keys, at.batch, at.part);
  if constexpr (Pv == PvFormat::kFp8) {
    __shared__ Sizes sizes;
    quantize_values<T, D>(p, at, bits, sizes);
    quantize_keys<T, D>(p, at, bits, [&] {
      // A copy scores like the key that it copies, so it must not count as another.
      const auto small = [&](int index) {
        const int key = stored_key(bits, index);
        return key >= 0 && sizes[0][key] + sizes[1][key] < 0;
      };
      return KeyBits::ballot(small(lane()), small(kWarp + lane()));
    });
  } else {
    quantize_keys<T, D>(p, at, bits, [] { return std::uint64_t{0}; });
    scale_values<T, D>(p, at, bits);
  }
}

}  // namespace

void quantize_kv(const KvFormat& format, const detail::PrepareArgs& from, const Keys& keys,
                 const QuantizedKv& to, const Shelf& shelf, cudaStream_t stream) {
  const Params params{
      .k = Source(from.k, shape_of(format), keys.order).through(from.k_map, format.dtype),
      .v = Source(from.v, shape_of(format), keys.order).through(from.v_map, format.dtype),
      .keys = keys,
      .out = to,
      .shelf = shelf.exists() ? shelf : Shelf{.blocks = keys.blocks},
      .heads = static_cast<int>(format.heads),
      .k_block = format.k_block,
      .format = format.qk,
      .rotate = format.rotate};
  const std::int64_t heads = (shelf.exists() ? 1 : format.batch) * format.heads;
  with_type_and_head_dim(format, [&]<class T, int D>() {
    const auto run = [&](auto kernel) {
      launch(kernel, heads * params.shelf.blocks, kTokenThreads, 0, stream, params);
    };
    switch (format.pv) {
      case PvFormat::kFp8:
        return run(quantize_kv_kernel<T, D, PvFormat::kFp8>);
      case PvFormat::k16Bit:
      case PvFormat::kAuto:
        return run(quantize_kv_kernel<T, D, PvFormat::k16Bit>);
    }
  });
}

}  // namespace fovea::cuda

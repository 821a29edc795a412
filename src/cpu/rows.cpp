#include "cpu/rows.hpp"

namespace fovea::cpu {
namespace {

/// Calls `body(i, offset)`. The contiguous case stands alone so that it is vectorised.
template <class Body>
void for_each_element(int count, std::int64_t stride, Body body) {
  if (stride == 1) {
    for (int i = 0; i < count; ++i) body(i, i);
  } else {
    for (int i = 0; i < count; ++i) body(i, i * stride);
  }
}

template <class Map>
void gather(const void* data, DType dtype, std::int64_t offset, std::int64_t stride, int count,
            float* out, Map map) {
  with_codec(dtype, [=]<class Codec>(Codec) {
    const auto* codes = static_cast<const typename Codec::Code*>(data) + offset;
    for_each_element(count, stride,
                     [=](int i, std::int64_t at) { out[i] = map(Codec::decode(codes[at])); });
  });
}

std::int64_t offset_of(const detail::View& view, Place place) {
  return view.offset(place.batch, place.token, place.head);
}

}  // namespace

constexpr Fp8Table kFp8Table = [] {
  Fp8Table table{};
  for (int code = 0; code < 256; ++code) {
    table.values[code] = Fp8::decode(static_cast<Fp8::Code>(code));
  }
  return table;
}();

void prefetch_row(const detail::View& view, Place place, int channels) {
  if (view.data == nullptr || view.channel_stride != 1) return;
  constexpr int kLine = 64;
  const int element = detail::element_bytes(view.dtype);
  const auto* row = static_cast<const std::byte*>(view.data) + offset_of(view, place) * element;
  for (int byte = 0; byte < channels * element; byte += kLine) __builtin_prefetch(row + byte);
}

void load_row(const detail::View& view, Place place, int channels, float* row) {
  gather(view.data, view.dtype, offset_of(view, place), view.channel_stride, channels, row,
         [](float x) { return x; });
}

void load_input(const detail::View& view, Place place, int channels, float* row) {
  gather(view.data, view.dtype, offset_of(view, place), view.channel_stride, channels, row,
         [](float x) { return x + x * 0.0F; });
}

void store_row(const detail::View& view, Place place, int channels, const float* row) {
  with_codec(view.dtype, [&]<class Codec>(Codec) {
    auto* codes = static_cast<typename Codec::Code*>(view.data) + offset_of(view, place);
    for_each_element(channels, view.channel_stride,
                     [=](int i, std::int64_t at) { codes[at] = Codec::encode(row[i]); });
  });
}

void fill_result(const detail::Result& result, Place place, int channels, float out, float lse) {
  Row row;
  std::fill_n(row.begin(), channels, out);
  store_row(result.out, place, channels, row.data());
  if (result.lse.data != nullptr) result.lse.at(place.batch, place.token, place.head) = lse;
}

void load_biases(const detail::MaskView& mask, Place query, std::int64_t key, int count,
                 Biases& biases) {
  const std::int64_t offset = query.batch * mask.batch_stride + query.head * mask.head_stride +
                              query.token * mask.query_stride + key * mask.key_stride;
  float* out = biases.data();
  if (mask.dtype == DType::kBool) {
    const auto* keep = static_cast<const std::uint8_t*>(mask.data) + offset;
    for_each_element(count, mask.key_stride, [=](int i, std::int64_t at) {
      out[i] = float_of(select(keep[at] != 0, 0, bits_of(-kInfinity)));
    });
  } else if (mask.dtype == DType::kInt32) {
    const auto* counts = static_cast<const std::int32_t*>(mask.data) + offset;
    for (int i = 0; i < count; ++i) out[i] = counts[i * mask.key_stride] > 0 ? 0 : -kInfinity;
  } else {
    // `mask_bias`, without its fmaxf: on x86 that is a call into the maths library per element.
    const float least = detail::mask_bias(std::numeric_limits<float>::lowest());
    gather(mask.data, mask.dtype, offset, mask.key_stride, count, out, [least](float x) {
      return float_of(
          select(x == -kInfinity, bits_of(x), bits_of(std::max(x * detail::kLog2E, least))));
    });
  }
  std::fill(biases.begin() + count, biases.end(), -kInfinity);
}

void transpose(const float* source, std::ptrdiff_t source_pitch, int rows, int columns,
               float* target, std::ptrdiff_t target_pitch) {
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  for (int row = 0; row < rows; row += 4) {
    for (int column = 0; column < columns; column += 4) {
      const auto load = [&](int i) {
        return load_quad(source + (row + i) * source_pitch + column);
      };
      const auto store = [&](int i, Quad quad) {
        store_quad(target + (column + i) * target_pitch + row, quad);
      };
      const Quad a = low(load(0), load(2));
      const Quad b = low(load(1), load(3));
      const Quad c = high(load(0), load(2));
      const Quad d = high(load(1), load(3));
      store(0, low(a, b));
      store(1, high(a, b));
      store(2, low(c, d));
      store(3, high(c, d));
    }
  }
}

}  // namespace fovea::cpu

#include "cpu/prepare/layout.hpp"

#include <bit>

namespace fovea::cpu {
namespace {

Coding coding_of(DType dtype) {
  if (dtype == DType::kBFloat16) return Coding::kBFloat16;
  return dtype == DType::kFloat16 ? Coding::kFloat16 : Coding::kFloat32;
}

std::size_t bytes_of_block(Coding coding, int channels) {
  std::size_t element = 0;
  with_codec(coding, [&]<class Codec>(Codec) { element = sizeof(typename Codec::Code); });
  return element * kBlock * channels;
}

}  // namespace

KvLayout::KvLayout(const KvFormat& format, const detail::Sparsity& sparse)
    : key_coding(coding_of(format.dtype)),
      value_coding(key_coding),
      depth(detail::round_up(static_cast<int>(format.head_dim), 4)),
      channels(detail::round_up(static_cast<int>(format.head_dim), kPanel)),
      heads(format.heads),
      key_blocks(detail::ceil_div<std::int64_t>(sparse.order.slots(format.tokens), kBlock)),
      proxies(sparse.proxies && !sparse.routes_only ? sparse.blocks(format.tokens) : 0),
      blocks(key_blocks + detail::ceil_div<std::int64_t>(proxies, kBlock)) {
  if (format.quantized) {
    key_coding = format.qk == QkFormat::kInt8 ? Coding::kInt8 : Coding::kFp8;
    if (format.pv == PvFormat::kFp8) value_coding = Coding::kFp8;
    if (format.rotate) depth = static_cast<int>(std::bit_ceil(static_cast<unsigned>(depth)));
  }
  if (sparse.routes_only) {
    channels = 0;
    if (sparse.kind != detail::Sparsity::Kind::kSkip) depth = 0;
  }
  key_scales = bytes_of_block(key_coding, depth);
  values = key_scales + (format.quantized ? kBlock * sizeof(float) : 0);
  block_bytes = values + bytes_of_block(value_coding, channels);

  detail::Arena arena(sequence_at(format.batch));
  biases = arena.take(format.batch * blocks * sizeof(Biases));
  stats = arena.take(format.quantized ? format.batch * heads * sizeof(HeadStats) : 0);
  data = arena.take(format.batch * heads * blocks * block_bytes);
  bytes = arena.size();
}

}  // namespace fovea::cpu

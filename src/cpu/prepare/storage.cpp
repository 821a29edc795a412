#include "cpu/prepare/storage.hpp"

namespace fovea::cpu {
namespace {

Coding coding_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return Coding::kBFloat16;
    case DType::kFloat16:
      return Coding::kFloat16;
    case DType::kFloat32:
      return Coding::kFloat32;
    case DType::kFloat8E4M3:
    case DType::kBool:
    case DType::kInt32:
      break;
  }
  std::abort();  // No format has such a type.
}

Coding coding_of(QkFormat qk) {
  switch (qk) {
    case QkFormat::kInt8:
      return Coding::kInt8;
    case QkFormat::kFp8:
      return Coding::kFp8;
  }
  std::abort();
}

Coding coding_of(PvFormat pv, DType dtype) {
  switch (pv) {
    case PvFormat::kFp8:
      return Coding::kFp8;
    case PvFormat::kAuto:
    case PvFormat::k16Bit:
      break;
  }
  return coding_of(dtype);
}

std::size_t bytes_of_block(Coding coding, int channels) {
  std::size_t element = 0;
  with_codec(coding, [&]<class Codec>(Codec) { element = sizeof(typename Codec::Code); });
  return element * kBlock * channels;
}

}  // namespace

KvStorage::KvStorage(const KvFormat& format, const detail::Sparsity& sparse)
    : key_coding(coding_of(format.dtype)),
      value_coding(key_coding),
      depth(detail::round_up(static_cast<int>(format.head_dim), 4)),
      channels(detail::round_up(static_cast<int>(format.head_dim), kPanel)),
      heads(format.heads),
      key_blocks(detail::ceil_div<std::int64_t>(sparse.order.slots(format.tokens), kBlock)),
      proxies(sparse.routes_only ? 0 : sparse.proxy_count(format.tokens)),
      blocks(key_blocks + detail::ceil_div<std::int64_t>(proxies, kBlock)) {
  if (format.quantized) {
    key_coding = coding_of(format.qk);
    value_coding = coding_of(format.pv, format.dtype);
    if (format.rotate) depth = static_cast<int>(std::bit_ceil(static_cast<unsigned>(depth)));
  }
  if (sparse.routes_only) {
    channels = 0;
    if (sparse.walk == detail::Sparsity::Walk::kRouted) depth = 0;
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

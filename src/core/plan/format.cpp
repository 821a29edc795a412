#include "core/plan/format.hpp"

#include <cstring>
#include <limits>

#include "core/check/tensors.hpp"

namespace fovea {
namespace detail {
namespace {

struct KeyFormat {
  const char* name;
  /// The default too.
  int largest_k_block;
  const char* k_blocks;
};

KeyFormat key_format(QkFormat qk) {
  switch (qk) {
    case QkFormat::kInt8:
      return {"int8", 16, "1, 4 or 16"};
    case QkFormat::kFp8:
      return {"fp8", 4, "1 or 4"};
  }
  fail("qk is ", static_cast<int>(qk), "; expected int8 or fp8");
}

/// Whether some recipe shares a scale among `k_block` keys of this number format.
bool has_k_block(QkFormat qk, int k_block) {
  return (k_block == 1 || k_block == 4 || k_block == 16) &&
         k_block <= key_format(qk).largest_k_block;
}

template <class Value>
void require(bool valid, const char* field, Value value) {
  if (!valid) {
    fail("prepared has a damaged header: its ", field, " is ", value,
         "; pass an unchanged buffer from prepare");
  }
}

/// Loading a bool that is neither 0 nor 1 is undefined, so flags are first looked at as bytes.
void require_flag(const bool& flag, const char* field) {
  unsigned char byte = 0;
  std::memcpy(&byte, &flag, 1);
  require(byte <= 1, field, int{byte});
}

void check_sizes(const KvFormat& format) {
  require(format.bytes >= sizeof(KvFormat) &&
              format.bytes <= std::uint64_t{std::numeric_limits<std::int64_t>::max()},
          "bytes", format.bytes);
  require(format.batch >= 0, "batch", format.batch);
  require(format.tokens >= 0, "tokens", format.tokens);
  require(format.heads >= 0, "heads", format.heads);
  require(format.head_dim >= 1 && format.head_dim <= kMaxHeadDim, "head_dim", format.head_dim);
  check_limits({"prepared"}, shape_of(format));
}

void check_recipe(const KvFormat& format) {
  const int qk = static_cast<int>(format.qk);
  const int pv = static_cast<int>(format.pv);
  if (format.quantized) {
    require(format.head_dim <= kMaxQuantizedHeadDim, "head_dim", format.head_dim);
    require(format.qk <= QkFormat::kFp8, "qk", qk);
    require(format.pv == PvFormat::kFp8 || format.pv == PvFormat::k16Bit, "pv", pv);
    require(has_k_block(format.qk, format.k_block), "k_block", int{format.k_block});
    require(format.smooth_k || !format.smooth_v, "smooth_v", format.smooth_v);
    return;
  }
  constexpr KvFormat kExact{};
  require(format.qk == kExact.qk, "qk", qk);
  require(format.pv == kExact.pv, "pv", pv);
  require(format.k_block == 0, "k_block", int{format.k_block});
  require(!format.smooth_k, "smooth_k", format.smooth_k);
  require(!format.smooth_v, "smooth_v", format.smooth_v);
  require(!format.rotate, "rotate", format.rotate);
}

/// Checks all that needs no engine: every field but `packing` and the exact value of `bytes`.
void check_format(const KvFormat& format) {
  if (format.magic != KvFormat::kMagic) {
    fail("prepared does not start with a fovea header; pass a buffer from prepare");
  }
  if (format.version < 1 || format.version > KvFormat::kVersion) {
    fail("prepared has format version ", format.version, " but this build reads versions 1 to ",
         KvFormat::kVersion, "; prepare the keys and values again");
  }
  require_flag(format.has_lengths, "has_lengths");
  require_flag(format.in_place, "in_place");
  require_flag(format.quantized, "quantized");
  require_flag(format.smooth_k, "smooth_k");
  require_flag(format.smooth_v, "smooth_v");
  require_flag(format.rotate, "rotate");
  // Such a format exists only inside a whole call, where the caller's K and V are at hand.
  require(!format.in_place, "in_place", format.in_place);
  for (const int byte : format.reserved) require(byte == 0, "reserved byte", byte);

  require(format.backend != Backend::kAuto && format.backend <= Backend::kSm86, "backend",
          format.backend);
  require(is_float(format.dtype) &&
              (format.dtype != DType::kFloat32 || format.backend == Backend::kCpu),
          "dtype", format.dtype);
  require(format.key_mask <= KeyMask::kAdditive, "key_mask", static_cast<int>(format.key_mask));
  check_sizes(format);
  check_recipe(format);
}

/// Whether `backend` is meant for this kind of device.
constexpr bool runs_on(Backend backend, Device device) {
  return backend == Backend::kAuto ||
         (backend == Backend::kCpu) == (device.type == DeviceType::kCpu);
}

}  // namespace

const char* name_of(QkFormat qk) { return key_format(qk).name; }

const char* name_of(PvFormat pv) {
  switch (pv) {
    case PvFormat::kAuto:
      return "auto";
    case PvFormat::kFp8:
      return "fp8";
    case PvFormat::k16Bit:
      return "16bit";
  }
  fail("pv is ", static_cast<int>(pv), "; expected auto, fp8 or 16bit");
}

const Engine& engine_for(Backend backend, Device device) {
  if (backend > Backend::kSm86) {
    fail("backend is ", backend, "; expected auto, cpu, sm90, sm80 or sm86");
  }
  if (!runs_on(backend, device)) {
    fail("backend is ", backend, " but the tensors are on ", device,
         "; use backend auto, or move the tensors");
  }
  return device.type == DeviceType::kCpu ? cpu::engine() : cuda::engine(device, backend);
}

const Engine& engine_for(const KvFormat& format, Device device) {
  check_format(format);
  if (!runs_on(format.backend, device)) {
    fail("prepared is in the format of backend ", format.backend, " but the tensors are on ",
         device, "; prepare the keys and values on that kind of device");
  }
  const Engine& engine = engine_for(format.backend, device);
  const KvFormat own = engine.complete(format);
  if (own != format) {
    fail("prepared has packing ", int{format.packing}, " and ", format.bytes,
         " bytes, but backend ", format.backend, " here uses packing ", int{own.packing}, " and ",
         own.bytes, " bytes; prepare the keys and values again on this machine");
  }
  return engine;
}

}  // namespace detail

Sage resolve(const Sage& recipe) {
  using namespace detail;
  const KeyFormat keys = key_format(recipe.qk);
  name_of(recipe.pv);  // Refuses a value that has none.
  if (recipe.q_block != 1) fail("q_block is ", recipe.q_block, "; every recipe has q_block 1");
  if (recipe.v_block != 1) fail("v_block is ", recipe.v_block, "; every recipe has v_block 1");
  const int k_block = recipe.k_block.value_or(keys.largest_k_block);
  if (!has_k_block(recipe.qk, k_block)) {
    fail("k_block is ", k_block, "; with qk ", keys.name, " it is ", keys.k_blocks);
  }
  Sage resolved = recipe;
  resolved.k_block = k_block;
  return resolved;
}

KvFormat read_kv_format(std::span<const std::byte> header) {
  if (header.size() < sizeof(KvFormat)) {
    detail::fail("prepared has ", header.size(), " bytes; its header alone needs ",
                 sizeof(KvFormat));
  }
  KvFormat format;
  std::memcpy(&format, header.data(), sizeof format);
  detail::check_format(format);
  return format;
}

}  // namespace fovea

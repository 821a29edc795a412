// Non-owning views of the caller's memory. fovea never allocates or frees device memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace fovea {

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32, kBool, kInt32, kFloat8E4M3 };

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A strided view of up to four dimensions. Strides count elements.
struct Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major view of `data`.
  static Tensor contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                           Device device = {});
};

/// Raw bytes on the tensors' device, aligned to `kAlignment`. They need not be initialised.
struct Buffer {
  static constexpr std::size_t kAlignment = 64;

  void* data = nullptr;
  std::size_t bytes = 0;
};

/// A `cudaStream_t` of the tensors' device. The CPU backend ignores it and returns when done.
struct Stream {
  void* handle = nullptr;
};

}  // namespace fovea

// Checks on addresses: that they are there, aligned, and that a call writes over nothing it uses.
#pragma once

#include "core/check/messages.hpp"

namespace fovea::detail {

/// The bytes that a tensor touches: from `begin`, along axes that are all taken as rising.
struct Footprint {
  struct Axis {
    std::int64_t stride = 0;
    /// From the first element to the last.
    std::int64_t reach = 0;
  };

  Name name;
  std::int64_t begin = 0, end = 0;
  std::int64_t element = 0;
  std::array<Axis, Tensor::kMaxRank> axes{};
};

/// Goes through the memory of one call. Name all that it writes first, then all that it reads.
class MemoryCheck {
 public:
  void writes(Name name, const Tensor& tensor);
  void reads(Name name, const Tensor& tensor) const;

 private:
  void check_apart(const Footprint& other) const;

  /// At most five gradients and the workspace.
  std::array<Footprint, 6> written_{};
  std::size_t count_ = 0;
};

/// Checks a buffer's size and alignment, and returns the `needed` bytes that the call will use.
Tensor used_bytes(Name name, Buffer buffer, std::size_t needed);

}  // namespace fovea::detail

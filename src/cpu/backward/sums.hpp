// The gradients of Q, K and V while they are summed, in fp32.
#pragma once

#include "cpu/prepare/prepared.hpp"

namespace fovea::cpu {

class Sums {
 public:
  /// The keys' sums lie like the blocks of `prepared`. With null buffers only `bytes` means
  /// anything.
  Sums(const detail::Problem& problem, const KvStorage& storage, const void* prepared,
       void* buffer);
  [[nodiscard]] std::size_t bytes() const {
    return (query_floats_ + 2 * key_floats_) * sizeof(float);
  }

  /// Each is a row of `KvStorage::channels`. A query is given by its token, and a key by its slot;
  /// a head's slots are consecutive.
  [[nodiscard]] float* dq(Place query) const;
  [[nodiscard]] float* dk(Place slot) const;
  [[nodiscard]] float* dv(Place slot) const { return dk(slot) + key_floats_; }

  /// Clears the rows that can be added to. The packing is that of the forward pass's keys.
  void clear(const Packing& packing) const;
  /// Writes dK and dV, with zeros for the keys that no query can see. They are all NaN unless the
  /// queries' offsets are `sound`.
  void store_keys(const Packing& packing, const detail::AttendArgs& queries, bool sound,
                  const detail::BackwardArgs& args) const;

 private:
  const detail::Problem& problem_;
  const KvStorage& storage_;
  const void* prepared_;
  std::int64_t channels_, query_floats_, key_floats_;
  float* data_;
};

}  // namespace fovea::cpu

// What `prepare` leaves for the later stages: packed blocks, then a sparse call's order and means.
#pragma once

#include "cpu/prepare/pool.hpp"

namespace fovea::cpu {

/// The parts of a prepared buffer. With a null buffer only `storage` and `bytes` mean anything.
struct Prepared {
  Prepared(const detail::Problem& problem, void* buffer)
      : storage(problem.kv, problem.sparse), means(problem, nullptr) {
    detail::Arena arena(storage.bytes);
    const std::size_t table = arena.take(Slots::bytes(problem.sparse.order, problem.kv.tokens));
    const std::size_t first_mean = arena.take(means.bytes());
    bytes = arena.size();
    if (buffer == nullptr) return;
    slots = Slots(problem.sparse.order, static_cast<std::byte*>(buffer) + table);
    means = BlockMeans(problem, static_cast<std::byte*>(buffer) + first_mean);
  }

  KvStorage storage;
  Slots slots;
  BlockMeans means;
  std::size_t bytes = 0;
};

}  // namespace fovea::cpu

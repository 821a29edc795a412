// What `prepare` leaves for the later stages: packed blocks, then a sparse call's order and means.
#pragma once

#include "cpu/order/clusters.hpp"
#include "cpu/prepare/pool.hpp"

namespace fovea::cpu {

/// The parts of a prepared buffer. With a null buffer only `storage` and `bytes` mean anything.
struct Prepared {
  Prepared(const detail::Problem& problem, void* buffer)
      : storage(problem.kv, problem.sparse, problem.sequences),
        means(problem, nullptr),
        clusters(problem, nullptr) {
    detail::Arena arena(storage.bytes);
    const std::size_t table = arena.take(Slots::bytes(problem.sparse.order, problem.kv.tokens));
    const std::size_t first_mean = arena.take(means.bytes());
    const std::size_t first_cluster = arena.take(clusters.bytes());
    bytes = arena.size();
    if (buffer == nullptr) return;
    means = BlockMeans(problem, static_cast<std::byte*>(buffer) + first_mean);
    clusters = Clusters(problem, static_cast<std::byte*>(buffer) + first_cluster);
    if (problem.sparse.order.by_content()) {
      query_slots = clusters.slots(Clusters::kQueries);
      key_slots = clusters.slots(Clusters::kKeys);
    } else {
      query_slots = key_slots =
          Slots(problem.sparse.order, static_cast<std::byte*>(buffer) + table);
    }
  }

  KvStorage storage;
  Slots query_slots, key_slots;
  BlockMeans means;
  Clusters clusters;
  std::size_t bytes = 0;
};

}  // namespace fovea::cpu

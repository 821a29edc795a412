// The `order` stage.
#include "core/plan/format.hpp"
#include "cpu/prepare/prepared.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

void write(const detail::Ordering& order, Slots found, const detail::Shape& shape,
           std::int32_t* to) {
  const auto slots = static_cast<int>(order.slots(shape.tokens));
#pragma omp parallel for if (shape.batch * shape.heads * slots >= kLeastSharedWork)
  for (std::int64_t head = 0; head < shape.batch * shape.heads; ++head) {
    const Slots own = found.of(head / shape.heads, head % shape.heads);
    for (int index = 0; index < slots; ++index) {
      const auto [slot, token] = order.placement(index);
      to[head * slots + slot] = static_cast<std::int32_t>(own.token(token));
    }
  }
}

}  // namespace

void write_orders(const detail::Task& task) {
  const detail::Problem& problem = task.problem;
  const detail::Ordering& order = problem.sparse.order;
  const Clusters clusters =
      Prepared(problem, order.by_content() ? task.keys.prepared : nullptr).clusters;
  if (order.by_content()) clusters.compute(task);
  write(order, clusters.slots(Clusters::kQueries), problem.q, task.sparse.query_order);
  write(order, clusters.slots(Clusters::kKeys), detail::shape_of(problem.kv),
        task.sparse.key_order);
}

}  // namespace fovea::cpu

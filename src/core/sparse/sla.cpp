// SLA's sparse part: runs of tokens, of which each block of queries keeps a fixed number.
#include "core/sparse/methods.hpp"

namespace fovea::detail {

Sparsity declare(const Sla& sla) {
  check_sparsity("sparsity", sla.sparsity, "key blocks");
  for (const std::int64_t size : {sla.query_block_size, sla.key_block_size}) {
    if (size < kBlock || size > kMaxPooledTokens || size % kBlock != 0) {
      fail("a block has ", size, " tokens; expected a multiple of ", kBlock, ", from ", kBlock,
           " to ", kMaxPooledTokens);
    }
  }
  return {.name = "Sla",
          .suffix = "_sla",
          .walk = Sparsity::Walk::kRouted,
          .means = true,
          .centred = true};
}

void fit(const Sla& sla, const Planner& planner, Sparsity& needs) {
  planner.check_no_modifiers();
  planner.check_poolable();
  planner.check_no_padding();
  needs.query_block_size = static_cast<int>(sla.query_block_size);
  needs.key_block_size = static_cast<int>(sla.key_block_size);
  const int blocks = needs.key_blocks(planner.problem.kv.tokens);
  TopRouter router;
  // No epsilon: LightX2V keeps 99 of 500 blocks at sparsity 0.8, not 100.
  router.add(blocks, static_cast<int>((1 - sla.sparsity) * blocks));
  needs.router = router;
}

}  // namespace fovea::detail

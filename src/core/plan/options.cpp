#include "fovea/options.hpp"

#include "core/check/messages.hpp"
#include "core/plan/format.hpp"

namespace fovea {

bool detail::has_k_block(QkFormat qk, int k_block) {
  return k_block == 1 || k_block == 4 || (k_block == 16 && qk == QkFormat::kInt8);
}

Sage resolve(const Sage& recipe) {
  using detail::fail;
  if (recipe.qk > QkFormat::kFp8) {
    fail("qk is ", static_cast<int>(recipe.qk), "; expected int8 or fp8");
  }
  if (recipe.pv > PvFormat::k16Bit) {
    fail("pv is ", static_cast<int>(recipe.pv), "; expected auto, fp8 or 16bit");
  }
  if (recipe.q_block != 1) fail("q_block is ", recipe.q_block, "; every recipe has q_block 1");
  if (recipe.v_block != 1) fail("v_block is ", recipe.v_block, "; every recipe has v_block 1");
  const bool int8 = recipe.qk == QkFormat::kInt8;
  const int k_block = recipe.k_block.value_or(int8 ? 16 : 4);
  if (!detail::has_k_block(recipe.qk, k_block)) {
    fail("k_block is ", k_block,
         int8 ? "; with qk int8 it is 1, 4 or 16" : "; with qk fp8 it is 1 or 4");
  }
  Sage resolved = recipe;
  resolved.k_block = k_block;
  return resolved;
}

}  // namespace fovea

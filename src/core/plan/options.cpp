#include "fovea/options.hpp"

#include "core/check/messages.hpp"
#include "core/plan/format.hpp"

namespace fovea {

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
  detail::fail("qk is ", static_cast<int>(qk), "; expected int8 or fp8");
}

}  // namespace

const char* detail::name_of(QkFormat qk) { return key_format(qk).name; }

const char* detail::name_of(PvFormat pv) {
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

bool detail::has_k_block(QkFormat qk, int k_block) {
  return (k_block == 1 || k_block == 4 || k_block == 16) &&
         k_block <= key_format(qk).largest_k_block;
}

Sage resolve(const Sage& recipe) {
  using detail::fail;
  const KeyFormat keys = key_format(recipe.qk);
  detail::name_of(recipe.pv);  // Refuses a value that has none.
  if (recipe.q_block != 1) fail("q_block is ", recipe.q_block, "; every recipe has q_block 1");
  if (recipe.v_block != 1) fail("v_block is ", recipe.v_block, "; every recipe has v_block 1");
  const int k_block = recipe.k_block.value_or(keys.largest_k_block);
  if (!detail::has_k_block(recipe.qk, k_block)) {
    fail("k_block is ", k_block, "; with qk ", keys.name, " it is ", keys.k_blocks);
  }
  Sage resolved = recipe;
  resolved.k_block = k_block;
  return resolved;
}

}  // namespace fovea

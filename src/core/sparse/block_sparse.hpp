// The caller's block pattern, as the backends read it.
#pragma once

#include <cstdint>

#include "core/sparse/sparsity.hpp"

namespace fovea::detail {

PatternView pattern_view(const BlockPattern& pattern, std::int64_t query_heads);

}  // namespace fovea::detail

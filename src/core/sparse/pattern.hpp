// The caller's block pattern: its checks, and its view.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check/tensors.hpp"
#include "core/engine.hpp"

namespace fovea::detail {

/// What messages call `pattern.blocks`.
Name blocks_name(const BlockPattern& pattern);

/// Checks the blocks and the indices.
void check_pattern(const BlockPattern& pattern, const Problem& problem, int block_size,
                   const Place& place);
void check_summaries(const BlockPattern& pattern, const KvFormat& kv, int block_size, Layout layout,
                     const Place& place);
void check_as_planned(const std::optional<BlockPattern>& given,
                      const std::optional<BlockPattern>& planned);

PatternView pattern_view(const BlockPattern& pattern, std::int64_t query_heads);

}  // namespace fovea::detail

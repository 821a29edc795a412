// The checks of FOVEA_CHECK=1, which wait for the device in order to look at its data. Without that
// variable, or while a stream is being captured, they do nothing.
#pragma once

#include <optional>

#include "core/engine.hpp"
#include "fovea/requests.hpp"

namespace fovea::detail {

void check_device_lengths(const Engine& engine, const KvFormat& format,
                          const std::optional<Tensor>& kv_lengths, Queue queue);
void check_device_header(const Engine& engine, const KvFormat& format, const void* prepared,
                         Queue queue);
/// Looks at the offsets, the lengths, and the page numbers below each length.
void check_device_requests(const Engine& engine, const Problem& problem, const Requests& requests,
                           const std::optional<Tensor>& kv_lengths, Queue queue);
/// Looks at every row of a BSR pattern. The other formats cannot be malformed.
void check_device_pattern(const Engine& engine, const Problem& problem, const BlockPattern& pattern,
                          Queue queue);

}  // namespace fovea::detail

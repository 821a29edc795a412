// Describes the caller's 16-bit tensors to TMA.
#pragma once

#include <cuda.h>

#include "core/numerics.hpp"
#include "core/views.hpp"

namespace fovea::cuda::sm90 {

/// Whether TMA can read this tensor where it lies.
bool tma_can_read(const detail::View& view, const detail::Shape& shape);

/// Boxes of 64 channels by `box_tokens` at (channel, token, head, batch), with the 128-byte
/// swizzle. What lies outside `shape` reads as zero. `tma_can_read` must hold.
CUtensorMap tensor_map(const detail::View& view, const detail::Shape& shape,
                       int box_tokens = detail::kBlock);

/// Like `tensor_map`, but at (channel, 64 - n, end, batch * heads + head) a box holds the `n`
/// tokens before `end`, and then zeros, which cost no traffic. Batch entries must follow their
/// heads. The room of 64 tokens before `view` must be the call's own: none of it is copied, but TMA
/// can fault if it is not mapped.
CUtensorMap trimming_map(const detail::View& view, const detail::Shape& shape);

}  // namespace fovea::cuda::sm90

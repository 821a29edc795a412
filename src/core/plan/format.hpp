// Which formats of prepared keys and values exist, and which engine reads each.
#pragma once

#include "core/engine.hpp"
#include "fovea/kv_format.hpp"

namespace fovea::detail {

/// As the options spell them.
const char* name_of(QkFormat qk);
const char* name_of(PvFormat pv);

/// Whether some recipe shares a scale among `k_block` keys of this number format.
bool has_k_block(QkFormat qk, int k_block);

/// The start of a format.
constexpr KvFormat format_of(const Shape& k, DType dtype) {
  return {.batch = k.batch,
          .tokens = k.tokens,
          .heads = k.heads,
          .head_dim = k.head_dim,
          .dtype = dtype};
}

/// The engine on `device` that reads and writes `format`, which may be any bytes at all.
const Engine& engine_for(const KvFormat& format, Device device);

}  // namespace fovea::detail

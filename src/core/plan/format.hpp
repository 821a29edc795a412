// Which formats of prepared keys and values exist, and which engine reads each.
#pragma once

#include "core/engine.hpp"

namespace fovea::detail {

/// As the options spell them.
const char* name_of(QkFormat qk);
const char* name_of(PvFormat pv);

/// The start of a format.
constexpr KvFormat format_of(const Shape& k, DType dtype) {
  return {.batch = k.batch,
          .tokens = k.tokens,
          .heads = k.heads,
          .head_dim = k.head_dim,
          .dtype = dtype};
}

const Engine& engine_for(Backend backend, Device device);
/// The engine on `device` that reads and writes `format`, which may be any bytes at all.
const Engine& engine_for(const KvFormat& format, Device device);

}  // namespace fovea::detail

#include "core/device_checks.hpp"

#include <array>
#include <cstdlib>
#include <string_view>

#include "core/messages.hpp"

namespace fovea::detail {
namespace {

bool enabled() {
  const char* value = std::getenv("FOVEA_CHECK");
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

void check_device_lengths(const Engine& engine, const KvFormat& format, LengthsView lengths,
                          Queue queue) {
  if (lengths.data == nullptr || !enabled()) return;
  for (std::int64_t batch = 0; batch < format.batch; ++batch) {
    std::int32_t length = 0;
    if (!engine.read(&length, lengths.data + batch * lengths.stride, sizeof length, queue)) return;
    if (length < 0 || length > format.tokens) {
      fail("kv_lengths[", batch, "] is ", length, "; expected 0 to ", format.tokens);
    }
  }
}

void check_device_header(const Engine& engine, const KvFormat& format, const void* prepared,
                         Queue queue) {
  std::array<std::byte, sizeof(KvFormat)> header{};
  if (!enabled() || !engine.read(header.data(), prepared, header.size(), queue)) return;
  if (read_kv_format(header) != format) {
    fail("prepared holds another format than the plan was made for; plan with the format of ",
         "this buffer");
  }
}

}  // namespace fovea::detail

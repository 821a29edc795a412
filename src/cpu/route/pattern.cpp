// Reads a tile's row of the caller's pattern.
#include "cpu/route/route.hpp"

namespace fovea::cpu {
namespace {

bool read_bsr_row(const detail::PatternView& pattern, std::int64_t offset, Route route) {
  const auto* offsets = static_cast<const std::int32_t*>(pattern.data) + offset;
  const std::int64_t begin = offsets[0];
  const std::int64_t end = offsets[pattern.row_stride];
  if (begin < 0 || end < begin || end > pattern.index_count) return false;
  std::int64_t last = -1;
  for (std::int64_t at = begin; at < end; ++at) {
    const std::int64_t block = pattern.indices[at * pattern.index_stride];
    if (block <= last || block >= std::ssize(route)) return false;
    route[block] = 1;
    last = block;
  }
  return true;
}

}  // namespace

bool find_routes(const detail::PatternRouter& /*router*/, const TileJob& job,
                 const Routing& routing) {
  const detail::PatternView& pattern = routing.args.pattern;
  const Route route = routing.route;
  const std::int64_t offset = pattern.row_offset(job.first.batch, job.first.head, job.route_row());
  const auto* flags = static_cast<const std::uint8_t*>(pattern.data);
  const auto* words = static_cast<const std::uint32_t*>(pattern.data);
  switch (pattern.format) {
    case PatternFormat::kMask:
      for (int block = 0; block < std::ssize(route); ++block) {
        route[block] = flags[offset + block * pattern.column_stride] != 0 ? 1 : 0;
      }
      break;
    case PatternFormat::kBits:
      for (int block = 0; block < std::ssize(route); ++block) {
        route[block] = (words[offset + block / 32 * pattern.column_stride] >> (block % 32)) & 1;
      }
      break;
    case PatternFormat::kBsr:
      if (read_bsr_row(pattern, offset, route)) break;
      std::ranges::fill(route, 0);
      return false;
  }
  return true;
}

}  // namespace fovea::cpu

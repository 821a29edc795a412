// Ranks on a mesh, and even shares of tokens and heads.
#include <algorithm>
#include <utility>

#include "core/check/messages.hpp"
#include "core/numerics.hpp"
#include "fovea/parallel.hpp"

namespace fovea::parallel {
namespace {

using detail::fail;

constexpr int kMaxRanks = 1 << 20;

/// The size of an axis, and the step between its ranks.
std::pair<int, int> extent(const Mesh& mesh, Axis axis) {
  switch (axis) {
    case Axis::kCfg:
      return {mesh.cfg, mesh.tp * mesh.shards()};
    case Axis::kTp:
      return {mesh.tp, mesh.shards()};
    case Axis::kSequence:
      return {mesh.shards(), 1};
    case Axis::kContext:
      return {mesh.context(), mesh.ulysses};
    case Axis::kRow:
      return {mesh.columns, mesh.ulysses};
    case Axis::kColumn:
      return {mesh.rows, mesh.columns * mesh.ulysses};
    case Axis::kUlysses:
      break;
  }
  return {mesh.ulysses, 1};
}

}  // namespace

int count_ranks(const Mesh& mesh) {
  const std::array<std::pair<const char*, int>, 6> axes{{{"ulysses", mesh.ulysses},
                                                         {"ring", mesh.ring},
                                                         {"attn2d[0]", mesh.rows},
                                                         {"attn2d[1]", mesh.columns},
                                                         {"tp", mesh.tp},
                                                         {"cfg", mesh.cfg}}};
  std::int64_t product = 1;
  for (const auto& [name, size] : axes) {
    product *= size;
    if (size < 1 || product > kMaxRanks) {
      fail(name, " is ", size, "; each size must be 1 or more, and their product at most ",
           kMaxRanks);
    }
  }
  if (mesh.cfg > 2) fail("cfg is ", mesh.cfg, "; guidance has two branches, so use 1 or 2");
  if (mesh.ring > 1 && (mesh.rows > 1 || mesh.columns > 1)) {
    fail("ring is ", mesh.ring, " and attn2d is (", mesh.rows, ", ", mesh.columns,
         "); they share one axis, so use one of the two");
  }
  return static_cast<int>(product);
}

void validate(const Mesh& mesh, int ranks) {
  if (const int product = count_ranks(mesh); product != ranks) {
    fail("the mesh has ", product, " ranks (cfg ", mesh.cfg, " x tp ", mesh.tp, " x ring ",
         mesh.ring, " x attn2d ", mesh.rows, " x ", mesh.columns, " x ulysses ", mesh.ulysses,
         ") but there are ", ranks, " processes; they must be equal");
  }
}

std::vector<int> group(const Mesh& mesh, Axis axis, int rank) {
  const int all = count_ranks(mesh);
  if (rank < 0 || rank >= all) fail("rank is ", rank, "; it must be 0 to ", all - 1);
  const auto [size, step] = extent(mesh, axis);
  const int first = rank - rank / step % size * step;
  std::vector<int> ranks(size);
  for (int i = 0; i < size; ++i) ranks[i] = first + i * step;
  return ranks;
}

Lengths split(std::int64_t total, int parts, std::int64_t unit) {
  if (total < 0) fail("tokens is ", total, "; it must not be negative");
  if (parts < 1 || unit < 1)
    fail("parts is ", parts, " and unit ", unit, "; both must be positive");
  const std::int64_t units = detail::ceil_div(total, unit);
  Lengths lengths(parts);
  for (int i = 0; i < parts; ++i) {
    lengths[i] = std::min(total, (units / parts + (i < units % parts ? 1 : 0)) * unit);
    total -= lengths[i];
  }
  return lengths;
}

HeadShares deal_heads(std::int64_t heads, std::int64_t kv_heads, int members) {
  if (members < 1 || heads < 0 || kv_heads < 0 || (heads > 0 && kv_heads == 0) ||
      (kv_heads > 0 && heads % kv_heads != 0)) {
    fail("cannot deal ", heads, " query heads and ", kv_heads, " key heads to ", members,
         " members; the query heads must be a multiple of the key heads");
  }
  const std::int64_t per_key = kv_heads > 0 ? heads / kv_heads : 0;
  HeadShares shares;
  std::int64_t next = 0;
  const auto give = [&](std::int64_t count) {
    shares.q.push_back({next, next + count});
    const std::int64_t first = next / std::max<std::int64_t>(per_key, 1);
    shares.kv.push_back({first, count > 0 ? detail::ceil_div(next + count, per_key) : first});
    next += count;
  };
  if (kv_heads >= members || kv_heads == 0) {
    for (const std::int64_t count : split(kv_heads, members)) give(count * per_key);
  } else {
    for (const std::int64_t sharers : split(members, static_cast<int>(kv_heads))) {
      for (const std::int64_t count : split(per_key, static_cast<int>(sharers))) give(count);
    }
  }
  return shares;
}

std::vector<HeadRun> head_runs(std::span<const Range> shares) {
  std::vector<HeadRun> runs;
  for (const Range& share : shares) {
    if (!runs.empty() && runs.back().heads == share.size()) {
      HeadRun& run = runs.back();
      if (run.members == 1) run.step = share.start - run.first;
      if (share.start == run.first + run.members * run.step) {
        ++run.members;
        continue;
      }
    }
    runs.push_back({.members = 1, .first = share.start, .heads = share.size()});
  }
  return runs;
}

}  // namespace fovea::parallel

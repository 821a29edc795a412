#include "core/parallel/schedule.hpp"

#include <numeric>

namespace fovea::parallel {
namespace {

using detail::kBlock;
using detail::Ordering;
using detail::Problem;

std::int64_t sum(std::span<const std::int64_t> lengths) {
  return std::reduce(lengths.begin(), lengths.end());
}

/// End to end from `start`, each range spanning `each` of the lengths.
std::vector<Range> spans(std::span<const std::int64_t> lengths, std::size_t each,
                         std::int64_t start = 0) {
  std::vector<Range> ranges;
  for (std::size_t i = 0; i < lengths.size(); i += each) {
    ranges.push_back({start, start + sum(lengths.subspan(i, each))});
    start = ranges.back().stop;
  }
  return ranges;
}

std::int64_t overlap(Range a, Range b) {
  return std::max<std::int64_t>(std::min(a.stop, b.stop) - std::max(a.start, b.start), 0);
}

/// Says whose queries and keys a member of the context stage attends to.
void choose_sources(const Sharding& sharding, Schedule& schedule) {
  const auto members = static_cast<int>(schedule.q_spans.size());
  const int place = schedule.place;
  const Context context = schedule.scheme.context;
  const int columns = context == Context::kAttention2d ? sharding.mesh.columns : 1;
  const int column = place % columns;
  for (int i = 0; i < columns; ++i) schedule.q_sources.push_back(place - column + i);
  for (int i = 0; i < members / columns; ++i) {
    schedule.kv_sources.push_back(context == Context::kRing ? (place - i + members) % members
                                                            : i * columns + column);
  }
  schedule.rows = {schedule.q_spans[place - column].start,
                   schedule.q_spans[place - column + columns - 1].stop};
  schedule.replicated = spans(split(sharding.replicated, columns), 1)[column];
}

Lengths tokens_of_slots(const Ordering& order, std::int64_t tokens) {
  Lengths table(order.slots(tokens));
  for (int index = 0; index < std::ssize(table); ++index) {
    const auto [slot, token] = order.placement(index);
    table[slot] = token;
  }
  return table;
}

/// Each member sends its tokens in the order of their slots.
void reorder(std::span<const Range> held, Schedule& schedule) {
  const Range own = held[schedule.place];
  const Range wanted = schedule.q_spans[schedule.place];
  Reshard& reshard = schedule.reshard;
  Blocks& blocks = schedule.blocks;
  blocks.of_tokens.resize(own.size());
  std::vector<Lengths> places(held.size());
  for (const Range& slots : schedule.q_spans) {
    reshard.sent.push_back(0);
    for (std::int64_t slot = slots.start; slot < slots.stop; ++slot) {
      const std::int64_t token = blocks.tokens[slot];
      if (token == Ordering::kPadding) continue;
      if (token >= own.start && token < own.stop) {
        reshard.picks.push_back(token - own.start);
        blocks.of_tokens[token - own.start] = slot / kBlock;
        ++reshard.sent.back();
      }
      if (slots == wanted) {
        const auto holder = std::ranges::upper_bound(held, token, {}, &Range::stop);
        places[holder - held.begin()].push_back(slot - wanted.start);
      }
    }
  }
  for (const Lengths& from : places) {
    reshard.received.push_back(std::ssize(from));
    reshard.places.insert(reshard.places.end(), from.begin(), from.end());
  }
}

/// Bytes to a token of one head.
std::int64_t row_bytes(const Problem& problem) {
  return problem.q.batch * problem.q.head_dim * detail::element_bytes(problem.kv.dtype);
}

std::int64_t lse_bytes(const Problem& problem) {
  return problem.q.batch * std::int64_t{sizeof(float)};
}

void count_ulysses(const detail::PlanData& whole, const Sharding& sharding,
                   const Schedule& schedule, Traffic& total) {
  const std::int64_t row = row_bytes(whole.problem);
  const int gates = (whole.call.inputs.gate ? 1 : 0) + (whole.call.inputs.fine_gate ? 1 : 0);
  const auto q_rows = [&](int tokens, int heads) {
    return schedule.q_tokens[tokens] * schedule.heads.q[heads].size();
  };
  const auto kv_rows = [&](int tokens, int heads) {
    return 2 * schedule.kv_tokens[tokens] * schedule.heads.kv[heads].size();
  };
  const int own = schedule.member;
  for (int other = 0; other < std::ssize(schedule.q_tokens); ++other) {
    if (other == own) continue;
    const std::int64_t there_and_back = q_rows(own, other) + q_rows(other, own);
    total.sent += (there_and_back + kv_rows(own, other)) * row;
    total.received += (there_and_back + kv_rows(other, own)) * row;
    total.extra += gates * q_rows(own, other) * row;
    if (sharding.return_lse) total.extra += q_rows(other, own) * lse_bytes(whole.problem);
  }
}

void count_context(const Problem& problem, const Schedule& schedule, Traffic& total) {
  const std::int64_t heads = schedule.heads.q[schedule.member].size();
  const std::int64_t key = 2 * schedule.heads.kv[schedule.member].size() * row_bytes(problem);
  const int own = schedule.place;
  for (const int other : schedule.q_sources) {
    if (other == own) continue;
    const std::int64_t theirs = schedule.q_spans[other].size();
    const std::int64_t bytes = (schedule.q_spans[own].size() + theirs) * heads * row_bytes(problem);
    total.sent += bytes;
    total.received += bytes;
    total.extra += theirs * heads * lse_bytes(problem);
  }
  const bool ring = schedule.scheme.context == Context::kRing;
  for (std::size_t step = 0; step < schedule.kv_sources.size(); ++step) {
    const int source = schedule.kv_sources[step];
    if (source == own) continue;
    total.received += schedule.kv_spans[source].size() * key;
    const int passed = ring ? schedule.kv_sources[step - 1] : own;
    total.sent += schedule.kv_spans[passed].size() * key;
    if (ring) total.ring += schedule.kv_spans[passed].size() * key;
  }
}

void count_blocks(const Problem& problem, const Sharding& sharding, const Schedule& schedule,
                  Traffic& total) {
  const std::int64_t heads = schedule.heads.q[schedule.member].size();
  const std::int64_t kv_heads = schedule.routed ? 2 * schedule.heads.kv[schedule.member].size() : 0;
  const Reshard& reshard = schedule.reshard;
  const std::int64_t row = row_bytes(problem);
  if (!reshard.sent.empty()) {
    const std::int64_t out = sum(reshard.sent) - reshard.sent[schedule.place];
    const std::int64_t back = sum(reshard.received) - reshard.received[schedule.place];
    total.extra += (out * (heads + kv_heads) + back * heads) * row;
    if (sharding.return_lse) total.extra += back * heads * lse_bytes(problem);
  }
  if (!schedule.routed) return;
  // A coarse term takes every block's mean query as well.
  const std::int64_t pooled = kv_heads + (problem.sparse.takes_gates ? heads : 0);
  const auto blocks =
      detail::ceil_div<std::int64_t>(schedule.q_spans[schedule.place].size(), kBlock);
  total.extra += (std::ssize(schedule.q_spans) - 1) * blocks * pooled * row;
}

}  // namespace

Schedule lay_out(const detail::PlanData& whole, const Sharding& sharding, const Scheme& scheme,
                 int shard) {
  const Problem& problem = whole.problem;
  const int members = scheme.ulysses ? sharding.mesh.ulysses : 1;
  Schedule schedule{.scheme = scheme, .member = shard % members, .place = shard / members};
  schedule.heads = deal_heads(problem.q.heads, problem.kv.heads, members);
  const int first = shard - schedule.member;
  schedule.q_tokens.assign(sharding.q.begin() + first, sharding.q.begin() + first + members);
  schedule.kv_tokens.assign(sharding.kv.begin() + first, sharding.kv.begin() + first + members);
  schedule.fused = scheme.ulysses && sharding.q == sharding.kv && sharding.replicated == 0 &&
                   problem.q.heads == problem.kv.heads;

  schedule.q_spans = spans(sharding.q, members);
  schedule.kv_spans = spans(sharding.kv, members, sharding.replicated);
  if (scheme.context == Context::kNone) {
    schedule.q_sources = schedule.kv_sources = {schedule.place};
    schedule.rows = schedule.q_spans[schedule.place];
    schedule.replicated = {0, sharding.replicated};
    return schedule;
  }
  const detail::Sparsity& sparse = problem.sparse;
  // Modified scores limit the smoothing in ways that `prepare` cannot be told of.
  schedule.prepared = scheme.context == Context::kRing && problem.kv.quantized &&
                      !is_sparse(problem) && !modifies_scores(problem);
  schedule.resharded = is_sparse(problem);
  schedule.routed = sparse.means;
  if (schedule.resharded) {
    const auto places = static_cast<int>(schedule.q_spans.size());
    schedule.q_spans =
        spans(split(sparse.order.slots(problem.q.tokens), places, sparse.query_block_size), 1);
  }
  if (schedule.routed) schedule.kv_spans = schedule.q_spans;
  choose_sources(sharding, schedule);
  return schedule;
}

void lay_out_blocks(const Problem& problem, const Sharding& sharding, Schedule& schedule) {
  const detail::Sparsity& sparse = problem.sparse;
  const std::vector<Range> held = spans(sharding.q, schedule.q_tokens.size());
  if (!sparse.order.is_native()) {
    schedule.blocks.tokens = tokens_of_slots(sparse.order, problem.q.tokens);
    reorder(held, schedule);
  } else if (held != schedule.q_spans) {
    for (std::size_t other = 0; other < held.size(); ++other) {
      schedule.reshard.sent.push_back(overlap(held[schedule.place], schedule.q_spans[other]));
      schedule.reshard.received.push_back(overlap(held[other], schedule.q_spans[schedule.place]));
    }
  }
}

Traffic traffic(const detail::PlanData& whole, const Sharding& sharding, const Schedule& schedule) {
  Traffic total;
  count_ulysses(whole, sharding, schedule, total);
  count_context(whole.problem, schedule, total);
  if (schedule.resharded) count_blocks(whole.problem, sharding, schedule, total);
  return total;
}

}  // namespace fovea::parallel

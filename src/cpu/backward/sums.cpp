#include "cpu/backward/sums.hpp"

#include "cpu/attend/requests.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

/// The slots of a batch entry that a walk can reach, as whole blocks.
std::int64_t reachable_slots(const Packing& packing, std::int64_t batch) {
  const int length = packing.sequence(batch).length;
  if (length < 0) return 0;
  return packing.slots.is_native() ? detail::round_up(length, kBlock)
                                   : packing.storage.key_blocks * kBlock;
}

/// Gives dK and dV one number at the tokens from `first` up to `end`.
void fill_keys(const detail::BackwardArgs& args, const detail::Shape& keys, std::int64_t batch,
               std::int64_t first, std::int64_t end, float value) {
  Row row;
  row.fill(value);
  const auto channels = static_cast<int>(keys.head_dim);
#pragma omp parallel for if ((end - first) * keys.heads * channels >= kLeastSharedWork)
  for (std::int64_t i = first * keys.heads; i < end * keys.heads; ++i) {
    const Place key{batch, i / keys.heads, i % keys.heads};
    store_row(args.dk, key, channels, row.data());
    store_row(args.dv, key, channels, row.data());
  }
}

}  // namespace

Sums::Sums(const detail::Problem& problem, const KvStorage& storage, const void* prepared,
           void* buffer)
    : problem_(problem),
      storage_(storage),
      prepared_(prepared),
      channels_(storage.channels),
      query_floats_(stored_queries(problem).batch * stored_queries(problem).tokens *
                    problem.q.heads * channels_),
      key_floats_(storage.room * storage.heads * kBlock * channels_),
      data_(static_cast<float*>(buffer)) {}

float* Sums::dq(Place query) const {
  const detail::Shape shape = stored_queries(problem_);
  const std::int64_t batch = problem_.sequences.ragged() ? 0 : query.batch;
  return data_ + ((batch * shape.heads + query.head) * shape.tokens + query.token) * channels_;
}

float* Sums::dk(Place slot) const {
  const Share share = storage_.share(prepared_, slot.batch);
  const std::int64_t first = share.index(storage_.heads, slot.head, 0) * kBlock;
  return data_ + query_floats_ + (first + slot.token) * channels_;
}

void Sums::clear(const Packing& packing) const {
  const std::int64_t heads = problem_.kv.heads;
#pragma omp parallel if (query_floats_ + key_floats_ >= kLeastSharedWork)
  {
#pragma omp for nowait
    for (std::int64_t i = 0; i < query_floats_; i += channels_) {
      std::fill_n(data_ + i, channels_, 0.0F);
    }
#pragma omp for
    for (std::int64_t i = 0; i < problem_.kv.batch * heads; ++i) {
      const Place first{i / heads, 0, i % heads};
      const std::int64_t floats = reachable_slots(packing, first.batch) * channels_;
      std::fill_n(dk(first), floats, 0.0F);
      std::fill_n(dv(first), floats, 0.0F);
    }
  }
}

void Sums::store_keys(const Packing& packing, const detail::AttendArgs& queries, bool sound,
                      const detail::BackwardArgs& args) const {
  const detail::Shape keys = stored_keys(problem_);
  const detail::OffsetsView& offsets = packing.args.k_map.offsets;
  const std::int64_t batch_size = problem_.kv.batch;
  const bool ragged = problem_.sequences.ragged();
  if (ragged) {
    // Offsets that do not ascend give some keys to several requests.
    if (!sound || !ascend(offsets, batch_size, keys.tokens)) {
      return fill_keys(args, keys, 0, 0, keys.tokens, kNaN);
    }
    fill_keys(args, keys, 0, 0, offsets.at(0), 0);
    fill_keys(args, keys, 0, offsets.at(batch_size), keys.tokens, 0);
  }
  const auto channels = static_cast<int>(keys.head_dim);
  for (std::int64_t batch = 0; batch < batch_size; ++batch) {
    const std::int64_t origin = ragged ? offsets.at(batch) : 0;
    const std::int64_t end = ragged ? offsets.at(batch + 1) : keys.tokens;
    const std::int64_t length = packing.sequence(batch).length;
    if (length < 0 || is_too_long(problem_, queries, batch)) {
      fill_keys(args, keys, batch, origin, end, kNaN);
      continue;
    }
    fill_keys(args, keys, batch, origin + length, end, 0);
    const std::int64_t slots = reachable_slots(packing, batch);
#pragma omp parallel for if (slots * keys.heads * channels >= kLeastSharedWork)
    for (std::int64_t i = 0; i < keys.heads * slots; ++i) {
      const Place slot{batch, i % slots, i / slots};
      const std::int64_t token = packing.token(slot);
      if (token == Slots::kPadding || token >= length) continue;
      // A NaN in a query reaches every sum of the blocks that it visits.
      const bool hidden =
          packing.biases(batch, slot.token / kBlock)[slot.token % kBlock] == -kInfinity;
      static constexpr Row kZeros{};
      const Place key{batch, origin + token, slot.head};
      store_row(args.dk, key, channels, hidden ? kZeros.data() : dk(slot));
      store_row(args.dv, key, channels, hidden ? kZeros.data() : dv(slot));
    }
  }
}

}  // namespace fovea::cpu

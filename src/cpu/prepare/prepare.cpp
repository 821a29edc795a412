#include "cpu/prepare/prepare.hpp"

#include <ranges>

#include "core/fp8_values.hpp"
#include "cpu/columns.hpp"
#include "cpu/prepare/prepared.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

/// K or V, what its proxies are made of, and where each request's tokens lie.
struct Source {
  const detail::View &tokens, &summary;
  const detail::KeyMap& map;
};

class Packer {
 public:
  explicit Packer(const Packing& packing)
      : packing_(packing),
        format_(packing.format),
        args_(packing.args),
        storage_(packing.storage),
        head_dim_(static_cast<int>(format_.head_dim)),
        first_proxy_(storage_.key_blocks * kBlock) {}

  /// Only bad offsets or lengths ask for more than the room. Who finds none gets no blocks.
  void write_shares() const {
    std::int64_t first = 0;
    for (int request = 0; request < format_.batch; ++request) {
      std::int64_t blocks = detail::ceil_div(std::max(given_length(request), 0), kBlock);
      if (first + blocks > storage_.room) blocks = 0;
      object_at<Share>(args_.prepared, storage_.share_at(request)) = {first, blocks};
      first += blocks;
    }
  }

  void write_sequence(std::int64_t batch) const {
    const int length = checked_length(static_cast<int>(batch));
    float top = detail::kNoScore;
    for (std::int64_t block = 0; block < key_slots(batch) / kBlock; ++block) {
      Biases& biases = packing_.biases(batch, block);
      read_key_mask(batch, block, length, biases);
      for (const float bias : biases) top = std::max(top, bias);
    }
    for (std::int64_t slot = first_proxy_; slot < storage_.blocks * kBlock; ++slot) {
      bias_of(batch, slot) = std::log2(static_cast<float>(proxy_size(batch, slot - first_proxy_)));
    }
    object_at<Sequence>(args_.prepared, KvStorage::sequence_at(batch)) = {
        .length = length, .least_kept_bias = top - detail::kPaddingBias};
  }

  void write_stats(std::int64_t batch, std::int64_t head) const {
    HeadStats& stats = stats_of(batch, head);
    if (format_.smooth_k) stats.key_mean = mean_of(keys(), batch, head, [](Row&) {});
    if (has_fp8_values()) write_value_stats(batch, head, stats);
  }

  void write_block(std::int64_t batch, std::int64_t head, std::int64_t block) const {
    auto* target = &object_at<std::byte>(args_.prepared,
                                         storage_.block_at(packing_.share(batch), head, block));
    Rows rows;
    for (int key = 0; key < kBlock; key += kPanel) {
      const Place first{batch, block * kBlock + key, head};
      write_keys(first, rows, target + storage_.key_scales / kBlock * key);
      if (storage_.channels > 0) write_values(first, rows, target + storage_.values, key);
    }
  }

 private:
  [[nodiscard]] bool has_fp8_values() const {
    return storage_.value_coding == Coding::kFp8 && storage_.channels > 0;
  }

  /// The slots of a batch entry's blocks of keys.
  [[nodiscard]] std::int64_t key_slots(std::int64_t batch) const {
    return std::min(packing_.share(batch).blocks * kBlock, first_proxy_);
  }

  [[nodiscard]] int given_length(int request) const {
    return detail::request_length(request, args_.lengths, args_.k_map.offsets, args_.sequences.pool,
                                  static_cast<int>(format_.tokens));
  }

  /// Negative unless every key of the request can be read, and has a slot.
  [[nodiscard]] int checked_length(int request) const {
    const detail::Shape& pool = args_.sequences.pool;
    const int length = given_length(request);
    if (length > key_slots(request)) return -1;
    if (args_.k_map.table == nullptr) return length;
    for (int column = 0; column * pool.tokens < length; ++column) {
      for (const int page :
           {args_.k_map.page(request, column), args_.v_map.page(request, column)}) {
        if (page < 0 || page >= pool.batch) return -1;
      }
    }
    return length;
  }

  [[nodiscard]] HeadStats& stats_of(std::int64_t batch, std::int64_t head) const {
    return object_at<HeadStats>(args_.prepared, storage_.stats_at(batch, head));
  }

  [[nodiscard]] float& bias_of(std::int64_t batch, std::int64_t slot) const {
    return packing_.biases(batch, slot / kBlock)[slot % kBlock];
  }

  /// The biases of `count` consecutive tokens.
  void read_run(std::int64_t batch, std::int64_t key, int count, Biases& biases) const {
    if (format_.key_mask != KeyMask::kNone) {
      return load_biases(args_.key_mask, {batch, 0, 0}, key, count, biases);
    }
    for (int i = 0; i < kBlock; ++i) biases[i] = i < count ? 0 : -kInfinity;
  }

  void read_key_mask(std::int64_t batch, std::int64_t block, std::int64_t length,
                     Biases& biases) const {
    const std::int64_t first = block * kBlock;
    if (packing_.slots.is_native()) {
      const auto count = static_cast<int>(std::clamp<std::int64_t>(length - first, 0, kBlock));
      return read_run(batch, first, count, biases);
    }
    Biases one;
    for (int i = 0; i < kBlock; ++i) {
      // Heads with orders of their own still drop the same slots.
      const std::int64_t key = packing_.token({batch, first + i, 0});
      read_run(batch, key, key != Slots::kPadding && key < length ? 1 : 0, one);
      biases[i] = one[0];
    }
  }

  /// How many keys a proxy stands for.
  [[nodiscard]] std::int64_t proxy_size(std::int64_t batch, std::int64_t proxy) const {
    const detail::Sparsity& sparse = packing_.sparse;
    if (proxy >= storage_.proxies) return 0;
    if (sparse.masked_proxies) return present_keys(packing_.biases(batch, proxy));
    const std::int64_t size = sparse.key_block_size;
    return std::min(size, format_.tokens - proxy * size);
  }

  /// Reads the key or the value in a slot, which may be a proxy's.
  void load(const Source& source, Place slot, Row& row) const {
    if (slot.token >= first_proxy_) {
      slot.token -= first_proxy_;
      return load_input(source.summary, slot, head_dim_, row.data());
    }
    packing_.prefetch_after(source.tokens, slot, source.map);
    slot.token = packing_.token(slot);
    load_input(source.tokens, locate(source.map, slot), head_dim_, row.data());
  }
  [[nodiscard]] Source keys() const { return {args_.k, packing_.k_summary, args_.k_map}; }
  [[nodiscard]] Source values() const { return {args_.v, packing_.v_summary, args_.v_map}; }

  /// Whether a key enters means and scales.
  [[nodiscard]] bool is_kept(std::int64_t batch, std::int64_t key) const {
    return bias_of(batch, key) >= packing_.sequence(batch).least_kept_bias;
  }

  /// The mean over the kept tokens, as `visit` leaves them; zero if there are none.
  template <class Visit>
  [[nodiscard]] PerChannel mean_of(const Source& source, std::int64_t batch, std::int64_t head,
                                   Visit visit) const {
    std::array<double, detail::kMaxQuantizedHeadDim> sums{};
    double count = 0;
    Row row;
    for (std::int64_t key = 0; key < key_slots(batch); ++key) {
      if (!is_kept(batch, key)) continue;
      load(source, {batch, key, head}, row);
      visit(row);
      for (int c = 0; c < head_dim_; ++c) sums[c] += row[c];
      ++count;
    }
    PerChannel mean{};
    for (int c = 0; c < head_dim_; ++c)
      mean[c] = static_cast<float>(sums[c] / std::max(count, 1.0));
    return mean;
  }

  void write_value_stats(std::int64_t batch, std::int64_t head, HeadStats& stats) const {
    PerChannel& min = stats.value_min;
    PerChannel& max = stats.value_max;
    min.fill(kInfinity);
    max.fill(-kInfinity);
    const auto widen_range = [&](const Row& row) {
      for (int c = 0; c < head_dim_; ++c) {
        min[c] = std::min(min[c], row[c]);
        max[c] = std::max(max[c], row[c]);
      }
    };
    const PerChannel mean = mean_of(values(), batch, head, widen_range);
    const PerChannel magnitude = mean_of(values(), batch, head, [&](Row& row) {
      for (int c = 0; c < head_dim_; ++c) row[c] = std::abs(row[c]);
    });
    // A caller's summaries need not lie within the range of the values.
    Row summary;
    for (std::int64_t slot = first_proxy_; slot < first_proxy_ + storage_.proxies; ++slot) {
      if (bias_of(batch, slot) == -kInfinity) continue;
      load(values(), {batch, slot, head}, summary);
      widen_range(summary);
    }
    PerChannel inverse_magnitude{};
    for (int c = 0; c < head_dim_; ++c) {
      if (min[c] > max[c]) min[c] = max[c] = 0;
      const detail::ValueTerms terms(mean[c], magnitude[c], min[c], max[c], format_.smooth_v);
      const float spread = std::max(max[c] - terms.offset, terms.offset - min[c]);
      stats.value_scale[c] = std::isfinite(mean[c])
                                 ? std::max(spread, detail::kLeastMagnitude) / detail::kFp8Max
                                 : kNaN;
      stats.value_offset[c] = terms.offset;
      stats.value_lean[c] = terms.lean;
      inverse_magnitude[c] = terms.inverse_magnitude;
    }
    mark_small_values(batch, head, inverse_magnitude);
  }

  /// Leaves a negative number in place of the scale of each such key, for `write_keys`.
  void mark_small_values(std::int64_t batch, std::int64_t head,
                         const PerChannel& inverse_magnitude) const {
    Row row;
    for (std::int64_t key = 0; key < key_slots(batch); ++key) {
      if (bias_of(batch, key) == -kInfinity) continue;
      load(values(), {batch, key, head}, row);
      float size = 0;
      for (int c = 0; c < head_dim_; ++c) size += detail::size_term(row[c], inverse_magnitude[c]);
      key_scale_of({batch, key, head}) = size;
    }
  }

  [[nodiscard]] float& key_scale_of(Place key) const {
    const std::size_t block =
        storage_.block_at(packing_.share(key.batch), key.head, key.token / kBlock);
    return (&object_at<float>(args_.prepared, block + storage_.key_scales))[key.token % kBlock];
  }

  /// Loads a panel's tokens and passes each to `adjust`. Dropped ones are never read.
  template <class Adjust>
  void load_panel(const Source& source, Place place, int width, Rows& rows, Adjust adjust) const {
    for (Row& row : rows) {
      const bool dropped = bias_of(place.batch, place.token) == -kInfinity;
      std::fill(row.begin() + (dropped ? 0 : head_dim_), row.begin() + width, 0.0F);
      if (!dropped) {
        load(source, place, row);
        adjust(row);
      }
      ++place.token;
    }
  }

  void write_keys(Place first, Rows& rows, std::byte* panel) const {
    load_panel(keys(), first, storage_.depth, rows, [&](Row& row) {
      if (!format_.quantized) return;
      const PerChannel& mean = stats_of(first.batch, first.head).key_mean;
      for (int c = 0; c < head_dim_; ++c) row[c] -= mean[c];
    });
    Columns columns(rows, storage_.depth);
    if (format_.quantized) {
      if (format_.rotate) columns.rotate();
      const PerToken scales = columns.fit(group_magnitudes(first, columns), format_.qk);
      for (Place key = first; const float scale : scales) {
        const bool marked = has_fp8_values() && key.token < first_proxy_ &&
                            bias_of(key.batch, key.token) != -kInfinity;
        float& stored = key_scale_of(key);
        stored = marked && stored < 0 ? -scale : scale;
        ++key.token;
      }
    }
    with_codec(storage_.key_coding, [&]<class Codec>(Codec) { columns.pack_as<Codec>(panel); });
  }

  /// For each key, the largest magnitude among the kept keys of its group; NaN if it holds one.
  /// A proxy is a group by itself.
  [[nodiscard]] PerToken group_magnitudes(Place first, const Columns& keys) const {
    PerToken magnitudes = keys.magnitudes(/*pairs=*/false);
    if (first.token >= first_proxy_) return magnitudes;
    for (int start = 0; start < kPanel; start += format_.k_block) {
      const int end = start + format_.k_block;
      float largest = 0;
      for (int i = start; i < end; ++i) {
        if (is_kept(first.batch, first.token + i)) largest = std::max(largest, magnitudes[i]);
      }
      for (int i = start; i < end; ++i) magnitudes[i] = std::isnan(magnitudes[i]) ? kNaN : largest;
    }
    return magnitudes;
  }

  /// `key` is the place of the first token within its block.
  void write_values(Place first, Rows& rows, std::byte* panels, int key) const {
    load_panel(values(), first, storage_.channels, rows, [&](Row& row) {
      if (storage_.value_coding != Coding::kFp8) return;
      const HeadStats& stats = stats_of(first.batch, first.head);
      for (int c = 0; c < head_dim_; ++c) {
        row[c] = (row[c] - stats.value_offset[c]) / stats.value_scale[c];
      }
    });
    with_codec(storage_.value_coding, [&]<class Codec>(Codec) {
      for (int channel = 0; channel < storage_.channels; channel += kPanel) {
        pack<Codec>(&rows[0][channel], kRowPitch, kPanel,
                    panels + (channel * kBlock + key * kPanel) * sizeof(typename Codec::Code));
      }
    });
  }

  const Packing& packing_;
  const KvFormat& format_;
  const detail::PrepareArgs& args_;
  const KvStorage& storage_;
  int head_dim_;
  /// The slot after the last block of keys.
  std::int64_t first_proxy_;
};

/// Writes the statistics, and then the blocks.
void pack_blocks(const Packing& packing) {
  const Packer packer(packing);
  const KvFormat& format = packing.format;
  const std::int64_t heads = format.batch * format.heads;
  // The blocks of all heads, up to the end of a batch entry.
  const auto end_of = [&](std::int64_t batch) {
    return packing.share(batch).index(format.heads, format.heads, 0);
  };
  const std::int64_t blocks = heads == 0 ? 0 : end_of(format.batch - 1);
#pragma omp parallel if (blocks * kBlock * format.head_dim >= kLeastSharedWork)
  {
    if (format.quantized) {
      // One thread sums a whole head, so the order of its sums is fixed.
#pragma omp for schedule(dynamic)
      for (std::int64_t i = 0; i < heads; ++i)
        packer.write_stats(i / format.heads, i % format.heads);
    }
#pragma omp for
    for (std::int64_t i = 0; i < blocks; ++i) {
      const auto entries = std::views::iota(0, static_cast<int>(format.batch));
      const int batch = *std::ranges::upper_bound(entries, i, {}, end_of);
      const Share share = packing.share(batch);
      const std::int64_t own = i - share.first * format.heads;
      packer.write_block(batch, own / share.blocks, own % share.blocks);
    }
  }
}

}  // namespace

void place_keys(const Packing& packing) {
  const Packer packer(packing);
  const KvFormat& format = packing.format;
  packing.slots.fill(packing.sparse.order, format.tokens);
  std::memset(packing.args.prepared, 0, packing.storage.data);
  if (packing.storage.ragged) packer.write_shares();
#pragma omp parallel for if (format.batch > 1 && format.batch * format.tokens >= kLeastSharedWork)
  for (std::int64_t batch = 0; batch < format.batch; ++batch) packer.write_sequence(batch);
}

void prepare_blocks(const detail::Task& task) {
  const KvFormat& format = task.problem.kv;
  const Prepared prepared(task.problem, task.keys.prepared);
  Packing packing{format, task.keys, prepared.storage, task.problem.sparse, prepared.key_slots};
  if (packing.sparse.order.by_content()) prepared.clusters.compute(task);
  place_keys(packing);
  if (task.keys.write_header) std::memcpy(task.keys.prepared, &format, sizeof format);
  if (packing.sparse.means) prepared.means.compute(packing, prepared.clusters.weights());
  switch (packing.sparse.proxies) {
    case detail::Sparsity::Proxies::kMeans:
      packing.k_summary = prepared.means.view(prepared.means.keys(0, 0));
      packing.v_summary = prepared.means.view(prepared.means.values(0, 0));
      break;
    case detail::Sparsity::Proxies::kGiven:
      packing.k_summary = task.sparse.k_summary;
      packing.v_summary = task.sparse.v_summary;
      break;
    case detail::Sparsity::Proxies::kNone:
      break;
  }
  if (prepared.storage.depth > 0) pack_blocks(packing);
}

}  // namespace fovea::cpu

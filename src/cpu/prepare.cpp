// Packs K and V into blocks, in three passes: masks, then each head's statistics, then the blocks.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/columns.hpp"
#include "cpu/layout.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

class Packer {
 public:
  Packer(const KvFormat& format, const detail::PrepareArgs& args)
      : format_(format),
        args_(args),
        layout_(format),
        head_dim_(static_cast<int>(format.head_dim)) {}

  [[nodiscard]] const KvLayout& layout() const { return layout_; }

  void write_sequence(std::int64_t batch) const {
    const detail::LengthsView& lengths = args_.lengths;
    const auto length = lengths.data != nullptr ? lengths.data[batch * lengths.stride]
                                                : static_cast<std::int32_t>(format_.tokens);
    const std::int64_t readable = length <= format_.tokens ? length : 0;
    float top = detail::kNoScore;
    for (std::int64_t block = 0; block < layout_.blocks; ++block) {
      auto& biases = object_at<Biases>(args_.prepared, layout_.biases_at(batch, block));
      const std::int64_t key = block * kBlock;
      const auto count = static_cast<int>(std::clamp<std::int64_t>(readable - key, 0, kBlock));
      if (format_.key_mask != KeyMask::kNone) {
        load_biases(args_.key_mask, {batch, 0, 0}, key, count, biases);
      } else {
        for (int i = 0; i < kBlock; ++i) biases[i] = i < count ? 0 : -kInfinity;
      }
      for (const float bias : biases) top = std::max(top, bias);
    }
    object_at<Sequence>(args_.prepared, KvLayout::sequence_at(batch)) = {
        .length = length, .least_kept_bias = top - detail::kPaddingBias};
  }

  void write_stats(std::int64_t batch, std::int64_t head) const {
    HeadStats& stats = stats_of(batch, head);
    if (format_.smooth_k) stats.key_mean = mean_of(args_.k, batch, head, [](Row&) {});
    if (layout_.value_coding == Coding::kFp8) write_value_stats(batch, head, stats);
  }

  void write_block(std::int64_t batch, std::int64_t head, std::int64_t block) const {
    auto* target = &object_at<std::byte>(args_.prepared, layout_.block_at(batch, head, block));
    Rows rows;
    for (int key = 0; key < kBlock; key += kPanel) {
      const Place first{batch, block * kBlock + key, head};
      write_keys(first, rows, target + layout_.key_scales / kBlock * key,
                 target + layout_.key_scales + key * sizeof(float));
      write_values(first, rows, target + layout_.values, key);
    }
  }

 private:
  [[nodiscard]] HeadStats& stats_of(std::int64_t batch, std::int64_t head) const {
    return object_at<HeadStats>(args_.prepared, layout_.stats_at(batch, head));
  }

  [[nodiscard]] float bias_of(std::int64_t batch, std::int64_t key) const {
    return object_at<Biases>(args_.prepared, layout_.biases_at(batch, key / kBlock))[key % kBlock];
  }

  /// Whether a key enters means and scales.
  [[nodiscard]] bool is_kept(std::int64_t batch, std::int64_t key) const {
    return bias_of(batch, key) >=
           object_at<Sequence>(args_.prepared, KvLayout::sequence_at(batch)).least_kept_bias;
  }

  /// The mean over the kept tokens, as `visit` leaves them; zero if there are none.
  template <class Visit>
  [[nodiscard]] Row mean_of(const detail::View& view, std::int64_t batch, std::int64_t head,
                            Visit visit) const {
    std::array<double, kMaxChannels> sums{};
    double count = 0;
    Row row{};
    for (std::int64_t key = 0; key < format_.tokens; ++key) {
      if (!is_kept(batch, key)) continue;
      load_input(view, {batch, key, head}, head_dim_, row.data());
      visit(row);
      for (int c = 0; c < head_dim_; ++c) sums[c] += row[c];
      ++count;
    }
    for (int c = 0; c < head_dim_; ++c) row[c] = static_cast<float>(sums[c] / std::max(count, 1.0));
    return row;
  }

  void write_value_stats(std::int64_t batch, std::int64_t head, HeadStats& stats) const {
    Row& min = stats.value_min;
    Row& max = stats.value_max;
    min.fill(kInfinity);
    max.fill(-kInfinity);
    const Row mean = mean_of(args_.v, batch, head, [&](const Row& row) {
      for (int c = 0; c < head_dim_; ++c) {
        min[c] = std::min(min[c], row[c]);
        max[c] = std::max(max[c], row[c]);
      }
    });
    if (format_.smooth_v) stats.value_mean = mean;
    for (int c = 0; c < head_dim_; ++c) {
      if (min[c] > max[c]) min[c] = max[c] = 0;
      const float spread = std::max(max[c] - stats.value_mean[c], stats.value_mean[c] - min[c]);
      stats.value_scale[c] = std::max(spread, detail::kLeastMagnitude) / detail::kFp8Max;
    }
    if (!format_.smooth_v) return;
    // Values on a bf16 grid, once shifted by their mean, round with a bias. Take it out.
    const Row mean_code = mean_of(args_.v, batch, head, [&](Row& row) {
      scale_values(stats, row);
      for (int c = 0; c < head_dim_; ++c) row[c] = Fp8::decode(Fp8::encode(row[c]));
    });
    for (int c = 0; c < head_dim_; ++c) {
      stats.value_offset[c] = mean[c] - mean_code[c] * stats.value_scale[c];
    }
  }

  void scale_values(const HeadStats& stats, Row& row) const {
    for (int c = 0; c < head_dim_; ++c) {
      row[c] = (row[c] - stats.value_mean[c]) / stats.value_scale[c];
    }
  }

  /// Loads a panel's tokens and passes each to `adjust`. Dropped ones are never read.
  template <class Adjust>
  void load_panel(const detail::View& view, Place place, int width, Rows& rows,
                  Adjust adjust) const {
    for (Row& row : rows) {
      const bool dropped = bias_of(place.batch, place.token) == -kInfinity;
      std::fill(row.begin() + (dropped ? 0 : head_dim_), row.begin() + width, 0.0F);
      if (!dropped) {
        load_input(view, place, head_dim_, row.data());
        adjust(row);
      }
      ++place.token;
    }
  }

  void write_keys(Place first, Rows& rows, std::byte* panel, std::byte* scales_target) const {
    load_panel(args_.k, first, layout_.depth, rows, [&](Row& row) {
      if (!format_.quantized) return;
      const Row& mean = stats_of(first.batch, first.head).key_mean;
      for (int c = 0; c < head_dim_; ++c) row[c] -= mean[c];
    });
    Columns keys(rows, layout_.depth);
    if (format_.quantized) {
      if (format_.rotate) keys.rotate();
      const PerToken scales = keys.fit(group_magnitudes(first, keys), layout_.key_coding);
      std::memcpy(scales_target, scales.data(), sizeof scales);
    }
    with_codec(layout_.key_coding, [&]<class Codec>(Codec) { keys.pack_as<Codec>(panel); });
  }

  /// For each key, the largest magnitude among the kept keys of its group; NaN if it holds one.
  [[nodiscard]] PerToken group_magnitudes(Place first, const Columns& keys) const {
    PerToken magnitudes = keys.magnitudes(/*pairs=*/false);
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
    load_panel(args_.v, first, layout_.channels, rows, [&](Row& row) {
      if (layout_.value_coding == Coding::kFp8)
        scale_values(stats_of(first.batch, first.head), row);
    });
    with_codec(layout_.value_coding, [&]<class Codec>(Codec) {
      for (int channel = 0; channel < layout_.channels; channel += kPanel) {
        pack<Codec>(&rows[0][channel], kMaxChannels, kPanel,
                    panels + (channel * kBlock + key * kPanel) * sizeof(typename Codec::Code));
      }
    });
  }

  const KvFormat& format_;
  const detail::PrepareArgs& args_;
  KvLayout layout_;
  int head_dim_;
};

}  // namespace

void prepare_blocks(const KvFormat& format, const detail::PrepareArgs& args) {
  const Packer packer(format, args);
  std::memset(args.prepared, 0, packer.layout().data);
  if (args.write_header) std::memcpy(args.prepared, &format, sizeof format);

  const std::int64_t heads = format.batch * format.heads;
  const std::int64_t blocks = packer.layout().blocks;
#pragma omp parallel if (heads * format.tokens * format.head_dim >= kLeastSharedWork)
  {
#pragma omp for
    for (std::int64_t batch = 0; batch < format.batch; ++batch) packer.write_sequence(batch);
    if (format.quantized) {
      // One thread sums a whole head, so the order of its sums is fixed.
#pragma omp for schedule(dynamic)
      for (std::int64_t i = 0; i < heads; ++i)
        packer.write_stats(i / format.heads, i % format.heads);
    }
#pragma omp for
    for (std::int64_t i = 0; i < heads * blocks; ++i) {
      packer.write_block(i / blocks / format.heads, i / blocks % format.heads, i % blocks);
    }
  }
}

}  // namespace fovea::cpu

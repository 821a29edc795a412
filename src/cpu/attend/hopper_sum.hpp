// The softmax and the value product in E4M3, as Hopper's loop does them (cuda/sm90/quantized.cuh):
// its weights, its stretches and its truncating accumulator. Tests without a GPU thus see its
// error.
#pragma once

#include <numeric>

#include "core/fp8_values.hpp"
#include "cpu/attend/query_tile.hpp"

namespace fovea::cpu {

/// Two blocks of keys, whose masked scores lie in the tile. Either may have a `count` of zero.
struct KeyStep {
  std::array<KeyBlock, 2> blocks{};
  /// Every query sees every key that is not dropped, with its score unchanged.
  bool plain = true;
};

/// The sums of the open stretches. The tile holds those of the finished ones.
class HopperSum {
 public:
  void open(const TileJob& job) {
    const KvFormat& format = job.problem.kv;
    const PerChannel& leans = job.stats().value_lean;
    leans_ = format.version > 1 ? leans.data() : nullptr;
    const float squares = std::inner_product(leans.begin(), leans.end(), leans.begin(), 0.0F);
    stretch_ = leans_ != nullptr
                   ? detail::stretch_steps(squares / static_cast<float>(format.head_dim))
                   : detail::kLongestStretch;
    takes_bytes_ =
        format.qk == QkFormat::kInt8 && format.k_block == kPanel && !modifies_scores(job.problem);
    channels_ = job.storage.channels;
    lanes_ = job.lanes();
    steps_ = 0;
    reference_.fill(detail::kNoScore);
    for (auto* numbers : {&weight_, &kept_ones_, &kept_probe_}) numbers->fill(0);
    for (int c = 0; c < channels_ + kPanel; ++c) std::fill_n(sums_[c], lanes_, 0.0F);
  }

  /// Says how many steps follow, in all.
  void expect(int steps) { stretch_share_ = detail::stretch_share(steps); }

  /// Without any keys, a step still counts towards its stretch's length.
  void add(const Kernel& kernel, const KeyStep& step, Tile& tile) {
    for (int first = 0; first < lanes_; first += kPanel) {
      const Survey found = survey(step, tile, first);
      const bool fast = found.bytes && found.fits;
      const auto weights = std::span(weight_).subspan(first, kPanel);
      if (!fast && found.has_sink) {
        take_sinks(step, found.top, tile, first);
      } else if (std::ranges::count(weights, 0.0F) == kPanel) {
        restart(found, tile, first);
      } else if (!found.fits) {
        raise(found.top, first);
      }
      weigh(step, fast || (found.bytes && !found.has_small_value), first);
    }
    std::fill_n(ones(), lanes_, 0.0F);
    for (const KeyBlock& block : step.blocks) {
      if (block.count > 0) add_values(kernel, block, tile);
    }
    for (int lane = 0; lane < lanes_; ++lane) weight_[lane] += ones()[lane];

    ++steps_;
    for (int first = 0; first < lanes_; first += kPanel) {
      if (steps_ % stretch_ == 0 ||
          (steps_ % detail::kCheckedSteps == 0 && loses_too_much(tile, first))) {
        close_stretch(tile, first);
      }
    }
  }

  /// Leaves the whole sums in the tile.
  void close(Tile& tile) {
    for (int first = 0; first < lanes_; first += kPanel) close_stretch(tile, first);
    std::copy_n(tile.sum, lanes_, tile.rounded_sum);
    if (leans_ == nullptr) return;
    std::array<float, kTileQueries> loss;
    for (int lane = 0; lane < lanes_; ++lane) {
      loss[lane] = detail::loss_of(kept_ones_[lane], kept_probe_[lane]);
    }
    for (int c = 0; c < channels_; ++c) {
      float* out = tile.out[c];
      for (int lane = 0; lane < lanes_; ++lane) {
        out[lane] = detail::restored(out[lane], loss[lane], leans_[c]);
      }
    }
  }

 private:
  /// As a warp does, the queries of a panel take their decisions together.
  using Warp = std::array<float, kPanel>;
  /// A GPU thread has 16 consecutive keys of each block, and four threads have a row.
  static constexpr int kThreads = kBlock / kPanel;

  /// What a warp finds in a step's scores.
  struct Survey {
    std::array<Warp, kThreads> peaks;
    Warp top;
    /// The weights can be made without exponentials; the scores fit under the references.
    bool bytes, fits;
    bool has_small_value, has_sink;
  };

  static float value_at(const KeyBlock& block, int key, int channel) {
    const int index = (channel / kPanel * kBlock + key) * kPanel + channel % kPanel;
    return kFp8Table.values[static_cast<std::uint8_t>(block.values[index])];
  }

  /// The weight whose byte is an affine function of `exponent`.
  static float byte_weight(float exponent) {
    constexpr float kShift = 0x1.8p23F;  // Adding this leaves a rounded integer in the lowest bits.
    const float byte = std::min(std::max(0.0F, 8 * exponent + detail::kByteOfOne), 126.0F);
    return Fp8::decode(static_cast<Fp8::Code>(bits_of(byte + kShift)));
  }

  [[nodiscard]] Survey survey(const KeyStep& step, const Tile& tile, int first) const {
    Survey found{.peaks = {},
                 .top = {},
                 .bytes = takes_bytes_ && step.plain,
                 .fits = true,
                 .has_small_value = false,
                 .has_sink = false};
    std::array<bool, kThreads> small{};
    float largest_scale = 0;
    for (Warp& peak : found.peaks) peak.fill(-kInfinity);
    for (const KeyBlock& block : step.blocks) {
      for (int key = 0; key < block.count; ++key) {
        Warp& peak = found.peaks[key / kPanel];
        for (int i = 0; i < kPanel; ++i) peak[i] = std::max(peak[i], block.scores[key][first + i]);
        if (block.key_scales[key] < 0) found.has_small_value = small[key / kPanel] = true;
        largest_scale = std::max(largest_scale, std::abs(block.key_scales[key]));
      }
    }
    for (int i = 0; i < kPanel; ++i) {
      const float reference = reference_[first + i];
      float of_small = -kInfinity;
      float of_others = -kInfinity;
      for (int thread = 0; thread < kThreads; ++thread) {
        float& best = small[thread] ? of_small : of_others;
        best = std::max(best, found.peaks[thread][i]);
      }
      found.top[i] = std::max(of_small, of_others);
      found.has_sink |=
          detail::is_sink(of_small, std::max(of_others, reference + detail::kFreshWeight));
      found.bytes &= std::abs(tile.factor[first + i]) * largest_scale <= detail::kMostByteFactor;
      found.fits &= found.top[i] - reference <= detail::kMostWeight;
    }
    return found;
  }

  /// Adds the step to the tile's sums with fp16 weights, and hides its keys from the stretch.
  void take_sinks(const KeyStep& step, const Warp& top, Tile& tile, int first) {
    constexpr float kLargestHalf = 65504;
    Warp reference;
    for (int i = 0; i < kPanel; ++i)
      reference[i] = std::max(top[i] - detail::kWidenedWeight, detail::kNoScore);
    const Warp share = share_reference(reference.data(), tile, first);
    for (const KeyBlock& block : step.blocks) {
      for (int key = 0; key < block.count; ++key) {
        float* scores = block.scores[key] + first;
        Warp weights;
        for (int i = 0; i < kPanel; ++i) {
          const float weight = std::min(std::exp2(scores[i] - reference[i]), kLargestHalf);
          weights[i] = Fp16::decode(Fp16::encode(weight)) * share[i];
          tile.sum[first + i] += weights[i];
          scores[i] = -kInfinity;
        }
        for (int c = 0; c < channels_; ++c) {
          const float value = value_at(block, key, c);
          for (int i = 0; i < kPanel; ++i) tile.out[c][first + i] += weights[i] * value;
        }
      }
    }
  }

  void restart(const Survey& found, const Tile& tile, int first) {
    for (int i = 0; i < kPanel; ++i) {
      const int lane = first + i;
      const float top = found.top[i];
      float own = 0;
      for (const Warp& peak : found.peaks) own += std::exp2(peak[i] - top);
      const float known =
          std::fmax(top + std::log2(own), tile.max[lane] + std::log2(kept_ones_[lane]));
      reference_[lane] =
          std::fmax(top - detail::kFreshWeight + detail::room_above(top, known), detail::kNoScore);
    }
  }

  void raise(const Warp& top, int first) {
    Warp shrink;
    for (int i = 0; i < kPanel; ++i) {
      float& reference = reference_[first + i];
      const float raised = std::max(reference, top[i] - detail::kFreshWeight);
      shrink[i] = std::exp2(reference - raised);
      reference = raised;
      weight_[first + i] *= shrink[i];
    }
    for (int c = 0; c < channels_ + 2; ++c) {
      for (int i = 0; i < kPanel; ++i) sums_[c][first + i] *= shrink[i];
    }
  }

  /// Replaces the scores by their weights, and fills each block up with zeros. The product takes no
  /// NaN, so the row's weight carries it.
  void weigh(const KeyStep& step, bool bytes, int first) {
    Warp reference;
    Warp nan{};
    std::copy_n(&reference_[first], kPanel, reference.begin());
    for (const KeyBlock& block : step.blocks) {
      for (int key = 0; key < block.count; ++key) {
        float* scores = block.scores[key] + first;
        for (int i = 0; i < kPanel; ++i) {
          const float exponent = scores[i] - reference[i];
          nan[i] += exponent < kInfinity ? 0 : kNaN;
          scores[i] = exponent < kInfinity ? exponent : -kInfinity;
        }
        if (bytes) {
          for (int i = 0; i < kPanel; ++i) scores[i] = byte_weight(scores[i]);
        } else {
          for (int i = 0; i < kPanel; ++i) scores[i] = std::exp2(scores[i]);
          for (int i = 0; i < kPanel; ++i) scores[i] = Fp8::decode(Fp8::encode(scores[i]));
        }
      }
      for (int key = block.count; block.count > 0 && key < kBlock; ++key) {
        std::fill_n(block.scores[key] + first, kPanel, 0.0F);
      }
    }
    for (int i = 0; i < kPanel; ++i) weight_[first + i] += nan[i];
  }

  void add_values(const Kernel& kernel, const KeyBlock& block, Tile& tile) {
    ValuePanel panel{.of = {}, .channels = 4};
    for (auto& values : panel.of) {
      values[0] = 1;
      values[1] = detail::kProbe;
    }
    kernel.multiply_truncating(block.scores, panel, sums_ + channels_, lanes_);
    panel.channels = kPanel;
    for (int first = 0; first < channels_; first += kPanel) {
      for (int key = 0; key < kBlock; ++key) {
        for (int c = 0; c < kPanel; ++c) {
          float& value = panel.of[key][c] = key < block.count ? value_at(block, key, first + c) : 0;
          if (!std::isnan(value)) continue;
          std::fill_n(tile.out[first + c], lanes_, kNaN);
          value = 0;
        }
      }
      kernel.multiply_truncating(block.scores, panel, sums_ + first, lanes_);
    }
  }

  [[nodiscard]] bool loses_too_much(const Tile& tile, int first) const {
    for (int lane = first; lane < first + kPanel; ++lane) {
      const float earlier = kept_ones_[lane] * std::exp2(tile.max[lane] - reference_[lane]);
      if (detail::loses_too_much(weight_[lane], probe()[lane], earlier * stretch_share_))
        return true;
    }
    return false;
  }

  void close_stretch(Tile& tile, int first) {
    const Warp share = share_reference(&reference_[first], tile, first);
    const auto add = [&](float* kept, const float* sums) {
      for (int i = 0; i < kPanel; ++i) kept[first + i] += sums[first + i] * share[i];
    };
    add(tile.sum, weight_.data());
    add(kept_ones_.data(), weight_.data());
    add(kept_probe_.data(), probe());
    for (int c = 0; c < channels_; ++c) add(tile.out[c], sums_[c]);
    for (int c = 0; c < channels_ + 2; ++c) std::fill_n(sums_[c] + first, kPanel, 0.0F);
    std::fill_n(&reference_[first], kPanel, detail::kNoScore);
    std::fill_n(&weight_[first], kPanel, 0.0F);
  }

  /// Brings the tile's sums and a new one with this `reference` to the larger of their references,
  /// and returns what the new one is then worth.
  Warp share_reference(const float* reference, Tile& tile, int first) {
    Warp of_kept;
    Warp of_new;
    for (int i = 0; i < kPanel; ++i) {
      float& kept = tile.max[first + i];
      const float both = std::max(kept, reference[i]);
      of_kept[i] = std::exp2(kept - both);
      of_new[i] = std::exp2(reference[i] - both);
      kept = both;
    }
    const auto shrink = [&](float* sums) {
      for (int i = 0; i < kPanel; ++i) sums[first + i] *= of_kept[i];
    };
    for (float* sums : {+tile.sum, kept_ones_.data(), kept_probe_.data()}) shrink(sums);
    for (int c = 0; c < channels_; ++c) shrink(tile.out[c]);
    return of_new;
  }

  [[nodiscard]] float* ones() { return sums_[channels_]; }
  [[nodiscard]] const float* probe() const { return sums_[channels_ + 1]; }

  /// V's channels, and then a panel that starts with the ones and the probe.
  ScoreRow sums_[detail::kMaxQuantizedHeadDim + kPanel];  // NOLINT(*-avoid-c-arrays)
  std::array<float, kTileQueries> reference_, weight_;
  /// Relative to the tile's `max`: the weight that went through the accumulator, and its probe.
  std::array<float, kTileQueries> kept_ones_, kept_probe_;
  /// Null for a buffer of version 1.
  const float* leans_;
  float stretch_share_;
  int channels_, lanes_, stretch_, steps_;
  bool takes_bytes_;
};

}  // namespace fovea::cpu

// QK-norm and RoPE, and their gradients. A token belongs to one thread.
#include "cpu/rows.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

float mean_square(const Row& row, int channels) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int c = 0; c < channels; ++c) sum += row[c] * row[c];
  return sum / static_cast<float>(channels);
}

enum class Turn : std::uint8_t { kForth, kBack };

void rotate(const detail::NormRopeArgs& args, Place place, Turn turn, Row& row) {
  if (args.cos.data == nullptr) return;
  const int pairs = args.angles;
  Row cos;
  Row sin;
  load_row(args.cos, place, pairs, cos.data());
  load_row(args.sin, place, pairs, sin.data());
  for (int i = 0; i < pairs; ++i) {
    const int first = args.split_pairs ? i : 2 * i;
    const int second = first + (args.split_pairs ? pairs : 1);
    const float a = row[first];
    const float b = row[second];
    const float sine = turn == Turn::kForth ? sin[i] : -sin[i];
    row[first] = a * cos[i] - b * sine;
    row[second] = a * sine + b * cos[i];
  }
}

void transform_token(const detail::NormRopeArgs& args, std::int64_t batch, std::int64_t token) {
  const int channels = static_cast<int>(args.shape.head_dim);
  Row row;
  Row weights;
  float of_token = 0;
  for (std::int64_t head = 0; args.across_heads && head < args.shape.heads; ++head) {
    load_row(args.x, {batch, token, head}, channels, row.data());
    of_token += mean_square(row, channels) / static_cast<float>(args.shape.heads);
  }
  for (std::int64_t head = 0; head < args.shape.heads; ++head) {
    const Place place{batch, token, head};
    load_row(args.x, place, channels, row.data());
    if (args.weight.data != nullptr) {
      const float square = args.across_heads ? of_token : mean_square(row, channels);
      const float factor = 1 / std::sqrt(square + args.eps);
      load_row(args.weight, place, channels, weights.data());
      for (int c = 0; c < channels; ++c) row[c] *= factor * weights[c];
    }
    rotate(args, place, Turn::kForth, row);
    store_row(args.out, place, channels, row.data());
  }
}

/// What the gradients need of one head. With g the output's gradient turned back, and f the norm's
/// factor, x gets f * (g * w - x * f^2 * mean(g * w * x)), and w the sum of g * x * f over tokens.
struct Terms {
  struct Means {
    float square = 0, product = 0;
  };

  void load(const detail::NormRopeBackwardArgs& args, Place place) {
    const detail::NormRopeArgs& forward = args.forward;
    const int channels = static_cast<int>(forward.shape.head_dim);
    load_row(args.out_grad, place, channels, grad.data());
    rotate(forward, place, Turn::kBack, grad);
    if (forward.weight.data == nullptr) return;
    load_row(forward.x, place, channels, x.data());
    load_row(forward.weight, place, channels, weight.data());
  }

  /// Of x * x, and of g * w * x.
  [[nodiscard]] Means means(int channels) const {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int c = 0; c < channels; ++c) sum += grad[c] * weight[c] * x[c];
    return {mean_square(x, channels), sum / static_cast<float>(channels)};
  }

  Row x, grad, weight;
};

/// Adds the token's share of the weight's gradient to `share`, which is [H,D], unless it is null.
void backward_token(const detail::NormRopeBackwardArgs& args, std::int64_t batch,
                    std::int64_t token, float* share) {
  const detail::NormRopeArgs& forward = args.forward;
  const std::int64_t heads = forward.shape.heads;
  const int channels = static_cast<int>(forward.shape.head_dim);
  Terms terms;
  Terms::Means of_token;
  for (std::int64_t head = 0; forward.across_heads && head < heads; ++head) {
    terms.load(args, {batch, token, head});
    const Terms::Means means = terms.means(channels);
    of_token.square += means.square / static_cast<float>(heads);
    of_token.product += means.product / static_cast<float>(heads);
  }
  for (std::int64_t head = 0; head < heads; ++head) {
    terms.load(args, {batch, token, head});
    if (forward.weight.data != nullptr) {
      const Terms::Means means = forward.across_heads ? of_token : terms.means(channels);
      const float factor = 1 / std::sqrt(means.square + forward.eps);
      const float along_x = factor * means.product;
      for (int c = 0; c < channels; ++c) {
        const float normed = terms.x[c] * factor;
        if (share != nullptr) share[head * channels + c] += terms.grad[c] * normed;
        terms.grad[c] = factor * (terms.grad[c] * terms.weight[c] - normed * along_x);
      }
    }
    store_row(forward.out, {batch, token, head}, channels, terms.grad.data());
  }
}

void sum_shares(const detail::NormRopeBackwardArgs& args) {
  const auto [rows, columns] = detail::shares_to_sum(args.forward, args.most_parts);
  const int channels = static_cast<int>(args.forward.shape.head_dim);
  const auto* shares = static_cast<const float*>(args.shares.data);
  detail::View by_head = args.weight_grad;
  by_head.head_stride = channels * by_head.channel_stride;
  for (std::int64_t head = 0; head < columns / channels; ++head) {
    Row sums{};
    for (std::int64_t row = 0; row < rows; ++row) {
      for (int c = 0; c < channels; ++c) sums[c] += shares[row * columns + head * channels + c];
    }
    store_row(by_head, {0, 0, head}, channels, sums.data());
  }
}

}  // namespace

void norm_rope_tokens(const detail::NormRopeArgs& args) {
  const detail::Shape& shape = args.shape;
  const std::int64_t tokens = shape.batch * shape.tokens;
#pragma omp parallel for if (tokens * shape.heads * shape.head_dim >= kLeastSharedWork)
  for (std::int64_t index = 0; index < tokens; ++index) {
    transform_token(args, index / shape.tokens, index % shape.tokens);
  }
}

void norm_rope_gradients(const detail::NormRopeBackwardArgs& args) {
  const detail::Shape& shape = args.forward.shape;
  const std::int64_t tokens = shape.batch * shape.tokens;
  const std::int64_t width = shape.heads * shape.head_dim;
  auto* shares = static_cast<float*>(args.shares.data);
  // The parts do not depend on the number of threads, so neither do the bits.
#pragma omp parallel for if (tokens * width >= kLeastSharedWork)
  for (int part = 0; part < args.most_parts; ++part) {
    float* share = shares == nullptr ? nullptr : shares + part * width;
    if (share != nullptr) std::fill_n(share, width, 0.0F);
    const std::int64_t end = tokens * (part + 1) / args.most_parts;
    for (std::int64_t index = tokens * part / args.most_parts; index < end; ++index) {
      backward_token(args, index / shape.tokens, index % shape.tokens, share);
    }
  }
  if (args.weight_grad.data != nullptr) sum_shares(args);
}

}  // namespace fovea::cpu

// QK-norm and RoPE, a token to a thread.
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

void rotate(const detail::NormRopeArgs& args, Place place, Row& row) {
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
    row[first] = a * cos[i] - b * sin[i];
    row[second] = a * sin[i] + b * cos[i];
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
    if (args.cos.data != nullptr) rotate(args, place, row);
    store_row(args.out, place, channels, row.data());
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

}  // namespace fovea::cpu

// Exact and 8-bit attention on the CPU, and the difference between them.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <memory>
#include <random>
#include <vector>

#include <fovea/fovea.hpp>

namespace {

constexpr std::int64_t kTokens = 512, kHeads = 4, kHeadDim = 64;
constexpr std::size_t kElements = kTokens * kHeads * kHeadDim;

fovea::Tensor view(std::vector<float>& data) {
  return fovea::Tensor::contiguous(data.data(), fovea::DType::kFloat32,
                                   {1, kTokens, kHeads, kHeadDim});
}

std::vector<float> run(const fovea::Inputs& inputs, const fovea::Options& options) {
  const fovea::Plan plan = fovea::plan(inputs, options);
  std::printf("%s: %s\n", plan.kernel().c_str(), plan.reason().c_str());

  std::vector<std::byte> memory(plan.workspace_bytes() + fovea::Buffer::kAlignment);
  fovea::Buffer workspace{memory.data(), memory.size()};
  std::align(fovea::Buffer::kAlignment, plan.workspace_bytes(), workspace.data, workspace.bytes);

  std::vector<float> out(kElements);
  fovea::attention(plan, inputs, {.out = view(out)}, workspace);
  return out;
}

}  // namespace

int main() try {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> q(kElements), k(kElements), v(kElements);
  for (std::vector<float>* tensor : {&q, &k, &v}) {
    for (float& value : *tensor) value = normal(random);
  }
  const fovea::Inputs inputs{.q = view(q), .k = view(k), .v = view(v)};

  const std::vector<float> exact = run(inputs, {});
  const std::vector<float> fast = run(inputs, {.quant = fovea::Sage{}});

  double difference = 0, norm = 0;
  for (std::size_t i = 0; i < kElements; ++i) {
    difference += std::pow(fast[i] - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  const double error = std::sqrt(difference / norm);
  std::printf("8-bit attention differs from exact by %.2f%%\n", 100 * error);
  return error < 0.05 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// 8-bit attention on a Hopper GPU, on the program's own stream and memory. Needs no nvcc.
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include <fovea/fovea.hpp>

namespace {

constexpr std::int64_t kTokens = 4096, kHeads = 8, kHeadDim = 128;
constexpr std::size_t kElements = kTokens * kHeads * kHeadDim;
constexpr std::size_t kBytes = kElements * sizeof(__nv_bfloat16);
constexpr int kSkipped = 77;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using Memory = std::unique_ptr<void, decltype(&cudaFree)>;

Memory allocate(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

Memory random_tensor(unsigned seed, float mean, cudaStream_t stream) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(mean);
  std::vector<__nv_bfloat16> host(kElements);
  std::ranges::generate(host, [&] { return __float2bfloat16(normal(random)); });
  Memory memory = allocate(kBytes);
  check(cudaMemcpyAsync(memory.get(), host.data(), kBytes, cudaMemcpyHostToDevice, stream));
  check(cudaStreamSynchronize(stream));
  return memory;
}

fovea::Tensor view(const Memory& memory) {
  return fovea::Tensor::contiguous(memory.get(), fovea::DType::kBFloat16,
                                   {1, kTokens, kHeads, kHeadDim}, {fovea::DeviceType::kCuda, 0});
}

}  // namespace

int main() try {
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::puts("There is no GPU to run on.");
    return kSkipped;
  }
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const Memory q = random_tensor(1, 0, stream), k = random_tensor(2, 0, stream);
  const Memory v = random_tensor(3, 5, stream), out = allocate(kBytes);
  const fovea::Inputs inputs{.q = view(q), .k = view(k), .v = view(v)};

  const fovea::Plan plan = fovea::plan(inputs, {.quant = fovea::Sage{}});
  std::printf("%s: %s\n", plan.kernel().c_str(), plan.reason().c_str());
  const Memory workspace = allocate(plan.workspace_bytes());
  fovea::attention(plan, inputs, {.out = view(out)}, {workspace.get(), plan.workspace_bytes()},
                   {stream});

  std::vector<__nv_bfloat16> host(kElements);
  check(cudaMemcpyAsync(host.data(), out.get(), kBytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));

  // Each output is a weighted mean of many values that were drawn around 5.
  const auto near = std::ranges::count_if(
      host, [](__nv_bfloat16 value) { return std::abs(__bfloat162float(value) - 5) < 1; });
  std::printf("%td of %zu outputs lie within 1 of 5\n", near, kElements);
  return near == std::ssize(host) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

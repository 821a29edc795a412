// Which token lies in each slot, and how many keys each proxy stands for.
#include "cuda/prepare/key_bits.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

using detail::Ordering;

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    order_kernel(const __grid_constant__ Ordering order, int slots, int* tokens) {
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (index >= slots) return;
  const auto [slot, token] = order.placement(index);
  tokens[slot] = token;
}

/// A warp to a proxy. Unless it is `masked`, it stands for its whole block.
__global__ void __launch_bounds__(kThreads) proxy_kernel(Keys keys, Proxies proxies, bool masked) {
  const int padded = proxies.keys.blocks * kBlock;
  const std::int64_t index = std::int64_t{blockIdx.x} * (kThreads / kWarp) + threadIdx.x / kWarp;
  const int proxy = static_cast<int>(index % padded);
  const int size = proxies.span * kBlock;
  int count = 0;
  if (proxy < proxies.keys.tokens) {
    count = masked ? __popcll(KeyBits(keys, static_cast<int>(index / padded), proxy).present)
                   : min(size, keys.tokens - proxy * size);
  }
  if (lane() == 0) proxies.keys.bias[index] = log2f(static_cast<float>(count));
}

}  // namespace

void order_slots(const Ordering& order, const Keys& keys, cudaStream_t stream) {
  launch(order_kernel, ceil_div(keys.tokens, kThreads), kThreads, 0, stream, order, keys.tokens,
         keys.order.tokens);
}

void weigh_proxies(const Keys& keys, const Proxies& proxies, std::int64_t batch, bool masked,
                   cudaStream_t stream) {
  launch(proxy_kernel, batch * proxies.keys.blocks * kBlock / (kThreads / kWarp), kThreads, 0,
         stream, keys, proxies, masked);
}

}  // namespace fovea::cuda

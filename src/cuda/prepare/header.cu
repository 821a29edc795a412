// The header of a prepared buffer is written and checked on the device, so neither waits for it.
#include "cuda/device.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void write_kernel(KvFormat format, KvFormat* header) { *header = format; }

__global__ void check_kernel(const __grid_constant__ KvFormat format, const std::uint8_t* header,
                             Keys keys, KeySpan* checked) {
  const std::int64_t batch = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (batch >= format.batch) return;
  const KeySpan span = keys.span(static_cast<int>(batch));
  bool valid = 0 <= span.begin && span.begin <= span.end && span.end <= span.length &&
               span.length <= keys.tokens;
  constexpr std::size_t kBackend = offsetof(KvFormat, backend);
  valid &= detail::buffers_of(Backend{header[kBackend]}) == detail::buffers_of(format.backend);
#pragma unroll
  for (std::size_t i = 0; i < sizeof(KvFormat); ++i) {
    valid &= i == kBackend || header[i] == reinterpret_cast<const std::uint8_t*>(&format)[i];
  }
  checked[batch] = valid ? span : KeySpan{.length = KeySpan::kInvalid};
}

}  // namespace

void write_header(const KvFormat& format, void* prepared, cudaStream_t stream) {
  launch(write_kernel, 1, 1, 0, stream, format, static_cast<KvFormat*>(prepared));
}

void check_header(const KvFormat& format, const void* prepared, const Keys& keys, KeySpan* checked,
                  cudaStream_t stream) {
  launch(check_kernel, ceil_div<std::int64_t>(format.batch, kThreads), kThreads, 0, stream, format,
         static_cast<const std::uint8_t*>(prepared), keys, checked);
}

}  // namespace fovea::cuda

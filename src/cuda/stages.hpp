// The stages around the attention loop, which every GPU family shares. Each queues kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "cuda/prepared.hpp"

namespace fovea::cuda {

/// Fills `keys` from the lengths and the key mask.
void route_keys(const Keys& keys, int batch, const detail::PrepareArgs& args, cudaStream_t stream);

void write_header(const KvFormat& format, void* prepared, cudaStream_t stream);

/// Copies the spans of a buffer from elsewhere into `checked`. They are invalid there if the
/// buffer's header is not `format`, or if they lead outside the keys.
void check_header(const KvFormat& format, const void* prepared, const Keys& keys, KeySpan* checked,
                  cudaStream_t stream);

/// Copies a 16-bit tensor of any strides into one whose rows are aligned to 16 bytes.
void copy_aligned(const detail::View& from, const detail::View& to, const detail::Shape& shape,
                  cudaStream_t stream);

/// Finds the mean of K, and the mean, range and scale of each channel of V.
void summarize_kv(const KvFormat& format, const detail::PrepareArgs& args, const PreparedKv& kv,
                  cudaStream_t stream);

/// Writes the 8-bit blocks of K and V, after `summarize_kv`.
void quantize_kv(const KvFormat& format, const detail::PrepareArgs& args, const PreparedKv& kv,
                 cudaStream_t stream);

/// Writes the 8-bit blocks of Q, and its shifts if the LSE is wanted.
void quantize_q(const detail::Problem& problem, const detail::AttendArgs& args,
                const PreparedKv& kv, const Scratch& scratch, cudaStream_t stream);

void merge(std::span<const detail::Result> parts, const detail::Shape& shape,
           const detail::Result& merged, cudaStream_t stream);

}  // namespace fovea::cuda

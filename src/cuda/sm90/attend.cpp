#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/tensor_map.hpp"

namespace fovea::cuda::sm90 {
namespace {

Division divide(const detail::Problem& problem) {
  const auto eight_bit = problem.kv.pv == PvFormat::k16Bit ? mixed_tiling : quantized_tiling;
  const auto tiling = problem.kv.quantized ? eight_bit : exact_tiling;
  const int groups = tiling(padded_head_dim(problem.q.head_dim), variant_of(problem)).groups;
  return {.tile_rows = groups * kBlock, .slices = slices_of(problem)};
}

void attend(const Call& call) {
  const KvFormat& format = call.problem.kv;
  if (!format.quantized) {
    return format.dtype == DType::kFloat16 ? attend_exact<DType::kFloat16>(call)
                                           : attend_exact<DType::kBFloat16>(call);
  }
  if (format.pv == PvFormat::k16Bit) {
    return format.qk == QkFormat::kFp8 ? attend_mixed<QkFormat::kFp8>(call)
                                       : attend_mixed<QkFormat::kInt8>(call);
  }
  return format.qk == QkFormat::kFp8 ? attend_quantized<QkFormat::kFp8>(call)
                                     : attend_quantized<QkFormat::kInt8>(call);
}

}  // namespace

Family family() {
  return {.backend = Backend::kSm90,
          .residents = 1,
          .reads_in_place = tma_can_read,
          .divide = divide,
          .attend = attend};
}

}  // namespace fovea::cuda::sm90

#include "cuda/sm80/kernels.hpp"

namespace fovea::cuda::sm80 {
namespace {

bool reads_in_place(const detail::View& view, const detail::Shape& shape) {
  return is_vectorized(view, shape.head_dim, 16);
}

Division divide(const detail::Problem& problem) {
  const Tiling tiling = tiling_of(padded_head_dim(problem.q.head_dim), variant_of(problem));
  return {.tile_rows = tiling.parts * kBlock, .slices = slices_of(problem)};
}

template <PvFormat Pv>
void attend_with(const Call& call) {
  return call.problem.kv.qk == QkFormat::kFp8 ? attend_quantized<QkFormat::kFp8, Pv>(call)
                                              : attend_quantized<QkFormat::kInt8, Pv>(call);
}

void attend(const Call& call) {
  const KvFormat& format = call.problem.kv;
  if (!format.quantized) {
    return format.dtype == DType::kFloat16 ? attend_exact<DType::kFloat16>(call)
                                           : attend_exact<DType::kBFloat16>(call);
  }
  return format.pv == PvFormat::kFp8 ? attend_with<PvFormat::kFp8>(call)
                                     : attend_with<PvFormat::k16Bit>(call);
}

}  // namespace

Family family() {
  return {.backend = Backend::kSm80,
          .residents = 2,
          .reads_in_place = reads_in_place,
          .divide = divide,
          .attend = attend};
}

}  // namespace fovea::cuda::sm80

#include "cuda/sm80/kernels.hpp"

namespace fovea::cuda::sm80 {
namespace {

bool reads_in_place(const detail::View& view, const detail::Shape& shape) {
  return is_vectorized(view, shape.head_dim, 16);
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
  return {.backend = Backend::kSm80, .reads_in_place = reads_in_place, .attend = attend};
}

}  // namespace fovea::cuda::sm80

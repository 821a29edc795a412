#include "cuda/sm90/launch.cuh"

namespace fovea::cuda::sm90 {

template void attend_exact<DType::kFloat16>(const Call& call);

}  // namespace fovea::cuda::sm90

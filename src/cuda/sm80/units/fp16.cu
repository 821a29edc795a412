#include "cuda/sm80/launch.cuh"

namespace fovea::cuda::sm80 {

template void attend_exact<DType::kFloat16>(const Call& call);

}  // namespace fovea::cuda::sm80

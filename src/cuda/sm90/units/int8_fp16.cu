#include "cuda/sm90/launch.cuh"

namespace fovea::cuda::sm90 {

template void attend_mixed<QkFormat::kInt8>(const Call& call);

}  // namespace fovea::cuda::sm90

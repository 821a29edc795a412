#include "cuda/sm90/launch.cuh"

namespace fovea::cuda::sm90 {

template void attend_quantized<QkFormat::kFp8>(const Call& call);

}  // namespace fovea::cuda::sm90

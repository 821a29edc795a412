#include "cuda/sm80/launch.cuh"

namespace fovea::cuda::sm80 {

template void attend_quantized<QkFormat::kInt8, PvFormat::k16Bit>(const Call& call);

}  // namespace fovea::cuda::sm80

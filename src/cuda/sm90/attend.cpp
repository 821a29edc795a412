#include "cuda/sm90/attend.hpp"

#include "cuda/sm90/kernels.hpp"

namespace fovea::cuda::sm90 {
namespace {

const char* format_name(const detail::Problem& problem) {
  if (!problem.kv.quantized) return problem.kv.dtype == DType::kFloat16 ? "fp16" : "bf16";
  if (problem.kv.pv == PvFormat::k16Bit) {
    return problem.kv.qk == QkFormat::kInt8 ? "int8_fp16" : "fp8_fp16";
  }
  return problem.kv.qk == QkFormat::kInt8 ? "int8_fp8" : "fp8_fp8";
}

const char* format_reason(const detail::Problem& problem) {
  if (!problem.kv.quantized) {
    return problem.kv.in_place && problem.q_in_place
               ? "TMA reads Q, K and V where they lie."
               : "TMA reads aligned copies of the tensors that it cannot read where they lie.";
  }
  if (problem.kv.pv == PvFormat::k16Bit) return "V is scaled by channel into fp16.";
  return has_shared_scales(problem.kv) && !problem.dense_mask
             ? "INT8 with a scale to 16 keys allows the softmax without exponentials."
             : "The softmax uses exponentials: the faster one needs INT8, k_block=16 and no dense "
               "mask.";
}

}  // namespace

detail::KernelChoice describe(const detail::Problem& problem) {
  const int head_dim = padded_head_dim(problem.q.head_dim);
  detail::KernelChoice choice{.name = "sm90_", .reason = format_reason(problem)};
  choice.name.append(format_name(problem)).append("_d").append(std::to_string(head_dim));
  if (head_dim != problem.q.head_dim) {
    choice.reason += " The head size is padded to " + std::to_string(head_dim) + ".";
  }
  if (problem.dense_mask) {
    choice.name += "_masked";
    choice.reason += " A mask that varies over heads or queries takes the slower, general kernel.";
  }
  if (problem.sparse.kind == detail::Sparsity::Kind::kSkip) {
    choice.name += "_skip";
    choice.reason += " Each 64 queries vote on whether to skip each 128 keys.";
  } else if (problem.sparse.kind != detail::Sparsity::Kind::kDense) {
    choice.name += "_routed";
    choice.reason += " Each 64 queries load the key blocks of their own routes.";
  }
  return choice;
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

}  // namespace fovea::cuda::sm90

// Names a kernel, and says why it was chosen.
#include "cuda/loop.hpp"

namespace fovea::cuda {
namespace {

const char* format_name(const detail::Problem& problem) {
  if (!problem.kv.quantized) return problem.kv.dtype == DType::kFloat16 ? "fp16" : "bf16";
  if (problem.kv.pv == PvFormat::k16Bit) {
    return problem.kv.qk == QkFormat::kInt8 ? "int8_fp16" : "fp8_fp16";
  }
  return problem.kv.qk == QkFormat::kInt8 ? "int8_fp8" : "fp8_fp8";
}

const char* format_reason(Backend backend, const detail::Problem& problem) {
  if (!problem.kv.quantized) {
    return problem.kv.in_place && problem.q_in_place
               ? "The kernel reads Q, K and V where they lie."
               : "The kernel reads aligned copies of the tensors that it cannot read where they "
                 "lie.";
  }
  if (problem.kv.pv == PvFormat::k16Bit) return "V is scaled by channel into fp16.";
  if (backend == Backend::kSm80) return "Each step's FP8 product is added to the output in fp32.";
  return has_shared_scales(problem.kv) && variant_of(problem) != Variant::kGeneral
             ? "INT8 with a scale to 16 keys allows the softmax without exponentials."
             : "The softmax uses exponentials: the faster one needs INT8, k_block=16, no dense "
               "mask and no softcap.";
}

}  // namespace

detail::KernelChoice describe(Backend backend, const detail::Problem& problem) {
  const int head_dim = padded_head_dim(problem.q.head_dim);
  detail::KernelChoice choice{.name = backend == Backend::kSm90 ? "sm90_" : "sm80_",
                              .reason = format_reason(backend, problem)};
  choice.name.append(format_name(problem)).append("_d").append(std::to_string(head_dim));
  if (head_dim != problem.q.head_dim) {
    choice.reason += " The head size is padded to " + std::to_string(head_dim) + ".";
  }
  switch (variant_of(problem)) {
    case Variant::kGeneral:
      choice.name += "_general";
      choice.reason +=
          " A mask that varies over heads or queries, a softcap or a head size over 256 takes the "
          "slower, general kernel.";
      break;
    case Variant::kSkip:
      choice.name += "_skip";
      choice.reason += " Each 64 queries vote on whether to skip each 128 keys.";
      break;
    case Variant::kRouted:
      choice.name += "_routed";
      choice.reason += " Each 64 queries load the key blocks of their own routes.";
      break;
    case Variant::kPlain:
      break;
  }
  if (problem.sparse.kind == detail::Sparsity::Kind::kSkip &&
      variant_of(problem) != Variant::kSkip) {
    choice.reason += " At this head size skip-softmax skips nothing.";
  }
  return choice;
}

}  // namespace fovea::cuda

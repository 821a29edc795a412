// Finds the kernel that a problem needs, and then describes it or refuses.
#include "cuda/family.hpp"

#include "core/check/messages.hpp"
#include "cuda/loop.hpp"

namespace fovea::cuda {
namespace {

using detail::fail;
using detail::Problem;

Numbers numbers_of(const KvFormat& format) {
  using enum Numbers;
  if (!format.quantized && format.dtype == DType::kBFloat16) return kBf16;
  if (!format.quantized && format.dtype == DType::kFloat16) return kFp16;
  const auto by_values = [&](Numbers with_fp8, Numbers with_fp16) {
    switch (format.pv) {
      case PvFormat::kFp8:
        return with_fp8;
      case PvFormat::k16Bit:
        return with_fp16;
      case PvFormat::kAuto:
        break;
    }
    fail<Error>("a kernel was chosen before pv was resolved");
  };
  if (format.quantized) {
    switch (format.qk) {
      case QkFormat::kInt8:
        return by_values(kInt8Fp8, kInt8Fp16);
      case QkFormat::kFp8:
        return by_values(kFp8Fp8, kFp8Fp16);
    }
  }
  fail<Error>("no GPU kernel reads keys of ", format.dtype, " in this format");
}

Variant variant_of(const Problem& problem) {
  switch (problem.sparse.walk) {
    case detail::Sparsity::Walk::kVoted:
      return Variant::kSkip;
    case detail::Sparsity::Walk::kRouted:
      return Variant::kRouted;
    case detail::Sparsity::Walk::kRange:
      break;
  }
  const bool general = modifies_scores(problem) || problem.q.head_dim > kMaxSlice;
  return general ? Variant::kGeneral : Variant::kPlain;
}

/// Whether only a gathering kernel can read the keys where they lie.
bool needs_gathering(const Problem& problem) {
  const detail::Sequences& sequences = problem.sequences;
  return problem.kv.in_place && sequences.kind == detail::Sequences::Kind::kPaged &&
         (sequences.fp8_keys || sequences.pool.tokens % kPageRun != 0);
}

Division division_of(const Family& family, const Problem& problem, Kernel kernel) {
  const int slice = is_exact(kernel.numbers) ? kMaxSlice : slice_channels(kernel.head_dim);
  const Division apart{.tile_rows = family.tile_rows(kernel),
                       .slices = detail::ceil_div(kernel.head_dim, slice)};
  // A vote is among the queries of one head.
  return kernel.gathers && kernel.variant != Variant::kSkip ? share_tiles(problem, apart) : apart;
}

/// A part of a kernel's name, and what it adds to the reason.
struct Words {
  const char *name, *reason;
};

Words format_words(const Family& family, const Problem& problem, Kernel kernel) {
  const char* exact =
      problem.kv.in_place && problem.q_in_place
          ? "The kernel reads Q, K and V where they lie."
          : "The kernel reads aligned copies of the tensors that it cannot read where they lie.";
  const char* fp16 = "V is scaled by channel into fp16.";
  const char* fp8 = "Each step's FP8 product is added to the output in fp32.";
  if (sums_in_halves(kernel)) fp16 = fp8 = "Each step is summed in fp16, and then added in fp32.";
  if (family.byte_weights) {
    fp8 = has_shared_scales(problem.kv) && problem.softcap == 0
              ? "INT8 with a scale to 16 keys allows the softmax without exponentials."
              : "The softmax uses exponentials: the faster one needs INT8, k_block=16 and no "
                "softcap.";
  }
  switch (kernel.numbers) {
    case Numbers::kBf16:
      return {"bf16", exact};
    case Numbers::kFp16:
      return {"fp16", exact};
    case Numbers::kInt8Fp8:
      return {"int8_fp8", fp8};
    case Numbers::kFp8Fp8:
      return {"fp8_fp8", fp8};
    case Numbers::kInt8Fp16:
      return {"int8_fp16", fp16};
    case Numbers::kFp8Fp16:
      return {"fp8_fp16", fp16};
  }
  __builtin_unreachable();
}

/// With what a refusal calls the variant, and what it suggests instead.
struct VariantWords : Words {
  const char *subject, *remedy;
};

VariantWords variant_words(Variant variant) {
  switch (variant) {
    case Variant::kPlain:
      return {{"", ""}, "dense attention", "another quant or backend"};
    case Variant::kGeneral:
      return {{"_general",
               " A mask that varies over heads or queries, a softcap or a head size over 256 takes "
               "the general kernel."},
              "attention with a dense mask, a softcap or a head size over 256",
              "another backend"};
    case Variant::kSkip:
      return {{"_skip", " Each 64 queries vote on whether to skip each 128 keys."},
              "sparse attention by skip-softmax",
              "sparse=None"};
    case Variant::kRouted:
      return {{"_routed", " Each 64 queries load the key blocks of their own routes."},
              "sparse attention along routes",
              "sparse=None"};
  }
  __builtin_unreachable();
}

}  // namespace

Kernel Family::kernel_for(const Problem& problem) const {
  const Kernel usual{.numbers = numbers_of(problem.kv),
                     .head_dim = padded_head_dim(problem.q.head_dim),
                     .variant = variant_of(problem),
                     .desktop = desktop};
  Kernel gathering = usual;
  gathering.gathers = true;
  if (usual.variant == Variant::kPlain) gathering.variant = Variant::kGeneral;
  if (needs_gathering(problem)) {
    if (problem.sequences.fp8_keys && widens_to_fp16) gathering.numbers = Numbers::kFp16;
    return gathering;
  }
  if (!is_exact(usual.numbers) || is_sparse(problem) || problem.dense_mask ||
      problem.q.heads <= problem.kv.heads) {
    return usual;
  }
  // Its tiles are smaller and its loads slower, so sharing them must save a good part.
  const auto tiles = [&](Kernel of) { return division_of(*this, problem, of).tiles(problem); };
  return 4 * tiles(gathering) < 3 * tiles(usual) ? gathering : usual;
}

void Family::attend(const LoopInput& in) const { launch(kernel_for(in.problem), in); }

void Family::require(const Problem& problem) const {
  const Kernel kernel = kernel_for(problem);
  const int widest = widest_head(kernel.numbers, kernel.variant);
  if (kernel.head_dim <= widest) return;
  const VariantWords variant = variant_words(kernel.variant);
  if (widest == 0) {
    fail<NotImplementedError>("backend ", name, " has no ",
                              format_words(*this, problem, kernel).name, " kernel for ",
                              variant.subject, "; use ", variant.remedy);
  }
  fail<NotImplementedError>("the head size is ", problem.q.head_dim, ", and on backend ", name, " ",
                            variant.subject, " takes at most ", widest, "; use ", variant.remedy);
}

Division Family::divide(const Problem& problem) const {
  return division_of(*this, problem, kernel_for(problem));
}

detail::KernelChoice Family::describe(const Problem& problem) const {
  const Kernel kernel = kernel_for(problem);
  const Words format = format_words(*this, problem, kernel);
  const VariantWords variant = variant_words(variant_of(problem));
  const std::string head_dim = std::to_string(kernel.head_dim);
  detail::KernelChoice choice{.name = name, .reason = format.reason};
  choice.name.append("_").append(format.name).append("_d").append(head_dim).append(variant.name);
  if (kernel.head_dim != problem.q.head_dim) {
    choice.reason += " The head size is padded to " + head_dim + ".";
  }
  choice.reason += variant.reason;
  if (problem.dense_mask) choice.reason += " It leaves out the blocks that the mask hides.";
  if (kernel.gathers) {
    choice.name += "_gathered";
    choice.reason += " Each key is looked up by itself.";
    if (const int heads = divide(problem).tile_heads; heads > 1) {
      choice.reason += detail::concat(" A tile has ", heads, " query heads.");
    }
  }
  return choice;
}

}  // namespace fovea::cuda

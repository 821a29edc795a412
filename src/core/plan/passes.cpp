#include "core/plan/passes.hpp"

#include <cstddef>
#include <cstdint>

#include "core/plan/plan.hpp"

namespace fovea::detail {
namespace {

/// Prepared keys and values past this size are long enough for half the heads to fill a GPU.
constexpr std::size_t kLargeBytes = std::size_t{512} << 20;

void skip_heads(View& view, std::int64_t heads) {
  if (view.data == nullptr) return;
  view.data =
      static_cast<std::byte*>(view.data) + heads * view.head_stride * element_bytes(view.dtype);
}

}  // namespace

Problem plan_pass(const Engine& engine, const Problem& whole) {
  const KvFormat& kv = whole.kv;
  // The 8-bit copies of all heads would raise the peak memory of a video model.
  if (!kv.quantized || kv.bytes <= kLargeBytes || kv.heads % 2 != 0 ||
      whole.sparse.kind == Sparsity::Kind::kPattern || whole.sequences.ragged()) {
    return whole;
  }
  Problem half = whole;
  half.q.heads /= 2;
  half.kv.heads /= 2;
  half.kv = engine.complete(half.kv);
  return half;
}

void advance(const Problem& pass, PrepareArgs& keys, AttendArgs& args, SparseArgs& sparse) {
  const std::int64_t heads = pass.q.heads;
  skip_heads(keys.k, pass.kv.heads);
  skip_heads(keys.v, pass.kv.heads);
  skip_heads(args.q, heads);
  skip_heads(args.result.out, heads);
  skip_heads(sparse.gate, heads);
  skip_heads(sparse.fine_gate, heads);
  if (LseView& lse = args.result.lse; lse.data != nullptr) lse.data += heads * lse.head_stride;
  if (SinksView& sinks = args.sinks; sinks.data != nullptr) sinks.data += heads * sinks.stride;
  if (MaskView& mask = args.dense_mask; mask.data != nullptr) {
    mask.data = static_cast<const std::byte*>(mask.data) +
                heads * mask.head_stride * element_bytes(mask.dtype);
  }
}

}  // namespace fovea::detail

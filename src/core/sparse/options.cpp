// The ranges of the sparse modes' settings.
#include <cmath>
#include <variant>

#include "core/check/messages.hpp"
#include "core/check/tensors.hpp"
#include "core/sparse/plan.hpp"
#include "fovea/sparse.hpp"

namespace fovea {

using namespace detail;

namespace {

void check_settings(const Vsa& vsa) {
  if (std::isnan(vsa.sparsity) || vsa.sparsity < 0 || vsa.sparsity > 1) {
    fail("sparsity is ", Exact{vsa.sparsity}, "; expected 0 to 1, the share of tiles left out");
  }
}

void check_settings(const Sol& sol) {
  finite_float({"tau"}, sol.tau);
  if (sol.thresh_type > SolThreshold::kExact) {
    fail("thresh_type is ", static_cast<int>(sol.thresh_type), "; expected diag or exact");
  }
  if (sol.token_order > TokenOrder::kHilbert) {
    fail("token_order is ", sol.token_order, "; expected native, morton or hilbert");
  }
  if (sol.sink && (sol.sink->start < 0 || sol.sink->stop < sol.sink->start)) {
    fail("sink is ", *sol.sink, "; expected (start, stop) with 0 <= start <= stop");
  }
}

void check_settings(const SkipSoftmax& skip) {
  if (!std::isfinite(skip.threshold_scale_factor)) {
    fail("threshold_scale_factor is ", skip.threshold_scale_factor,
         "; it must be finite, and 0 skips nothing");
  }
}

void check_settings(const BlockSparse& pattern) {
  const int size = pattern.block_size;
  if (size < kBlock || size > kMaxSparseKeys || size % kBlock != 0) {
    fail("block_size is ", size, "; expected a multiple of ", kBlock, ", from ", kBlock, " to ",
         kMaxSparseKeys);
  }
  if (pattern.masked_summaries && size != kBlock) {
    fail("block_size is ", size, "; masked_summaries needs ", kBlock);
  }
}

}  // namespace

void validate(const Sparse& sparse) {
  std::visit([](const auto& mode) { check_settings(mode); }, sparse);
}

}  // namespace fovea

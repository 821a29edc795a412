// What the Hopper loop asks of a number format. The loading warps use its `Source`, which does no
// arithmetic; the computing warpgroups use the rest, which starts no copy.
#pragma once

#include "cuda/attend/params.cuh"
#include "cuda/ptx/barrier.cuh"

namespace fovea::cuda::sm90 {

/// One thread starts each load, and exactly the stated bytes land on `done`.
template <class S>
concept OperandSource =
    requires(const LoopInput& in, const S::P& p, const S::Placed& tile, int group,
             const S::KeyStep& step, S::StepNotes& notes, std::uint8_t* to, Barrier& done) {
      S::operands(in);
      S::place(p, tile);  // Adds what the loads of keys and values need in every step.
      S::load_queries(p, tile, group, to, done);     // kQueryBytes
      S::load_keys(p, tile, step, to, notes, done);  // kKeyBytes, and each block's scale_bytes(p)
      S::load_values(p, tile, step, to, done);       // kValueBytes
      int{S::kQueryBytes + S::kKeyBytes + S::scale_bytes(p) + S::kValueBytes};
      int{S::kOnesBytes};  // Of the rows of ones that end each block of values.
      bool{S::kInPlace};   // Whether it also has TensorSource's members for pages and dropped keys.
    };

/// Where a format departs from the usual order of a step.
struct StepOrder {
  /// It waits for the values while the scores are multiplied, and not after its softmax.
  bool early_values = false;
  /// Its turn starts only after the maxima.
  bool late_turn = false;
  /// It calls `take_sinks` between `mask` and `make_room`.
  bool sinks = false;
  /// Without a modifier, its own `softmax` replaces all from `fits` to `weigh`.
  bool own_softmax = false;
};

/// An object holds a thread's running sums over one tile. The loop calls it in this order.
template <class F>
concept NumberFormat =
    (F::Source::kTiling.gathers || OperandSource<typename F::Source>) &&
    requires(const F::Source::P& p, const Tile& tile, int steps, F::GroupMemory& memory, F rows,
             F::Scores& scores, F::Preview preview, F::Weights& weights, const void* operand,
             unsigned flags, const F::Source::StepNotes& notes, const Unmodified& modifier,
             PerRow peak) {
      StepOrder{F::kOrder};
      int{F::stretch(p, tile)};  // Steps to a stretch. The warp that loads keys asks.
      F(p, tile, steps, memory);
      F::preset(scores);  // While the keys are awaited.
      F::start_scores(scores, operand, operand);
      preview = rows.preview(flags, notes);     // Reads the notes while the scores are multiplied.
      bool{rows.fits(scores, preview, flags)};  // True leaves out the next two.
      peak = rows.mask(scores, preview, flags, notes, modifier);  // Each row's maximum.
      rows.make_room(peak, flags);  // Raises the reference and rescales the sums, if it must.
      rows.weigh(weights, scores, preview);
      rows.add_values(weights, operand, flags);
      rows.end_step(flags);
      rows.finish(tile, true);  // False makes the rows NaN.
    };

}  // namespace fovea::cuda::sm90

// Copies the backward loop's operands into their sheets, a block to a thread block. That frees the
// loop of strides, packed requests, token orders, gates and whatever hidden tokens hold.
#include "cuda/backward/rows.cuh"
#include "cuda/backward/stages.hpp"

namespace fovea::cuda::backward {
namespace {

using detail::LseView;

struct Target {
  Sheet sheet;
  Entries entries;
  const int* order;
  Magnitudes* magnitudes;
  /// Of the sheet's heads, to a key head.
  int group;
};

/// The thread's rows of its thread block's block. The last thread block has the void one.
template <class T, int D>
class SheetRows : public Rows<D> {
  using Rows<D>::kCount, Rows<D>::slot, Rows<D>::unit;

 public:
  using Values = Rows<D>::Values;

  FOVEA_INLINE SheetRows(const Target& to, Side side) : to_(to), index(to.sheet.void_index()) {
    this->batch = this->head = 0;
    if (blockIdx.x != index) {
      // Heads vary fastest, since they are neighbours in the usual layout.
      const int block = static_cast<int>(blockIdx.x / to.sheet.heads);
      this->head = static_cast<int>(blockIdx.x % to.sheet.heads);
      this->batch = to.entries.owner(side, block);
      const Entry& entry = to.entries.at[this->batch];
      index = to.sheet.index(this->head, block);
      run = entry.runs[side];
      first_slot = (block - run.first_block) * kBlock;
      idle_ = entry.valid ? -INFINITY : NAN;
      used = first_slot < detail::round_up(run.tokens, kTileTokens);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int own = first_slot + slot(i);
      const bool takes_part = used && own >= run.begin && own < run.end;
      this->tokens[i] = !takes_part ? -1 : (to.order != nullptr ? to.order[own] : run.origin + own);
    }
  }

  FOVEA_INLINE void write(int operand, const Values& values) const {
    std::uint8_t* block = to_.sheet.strips_of(index, D);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      *reinterpret_cast<Channels<8>*>(block + unit_offset(D, slot(i), operand, unit())) = values[i];
    }
  }

  FOVEA_INLINE void write_terms(int i, float offset, float delta) const {
    if (unit() != 0) return;
    Terms& terms = to_.sheet.terms_of(index)[slot(i) / kStrip];
    terms.offsets[slot(i) % kStrip] = this->tokens[i] >= 0 ? offset : idle_;
    terms.deltas[slot(i) % kStrip] = delta;
  }

  static FOVEA_INLINE float dot(const Channels<8>& a, const Channels<8>& b) {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) sum = fmaf(a.get<T>(c), b.get<T>(c), sum);
    return Rows<D>::sum(sum);
  }

  [[nodiscard]] FOVEA_INLINE Magnitudes& magnitudes() const {
    return to_.magnitudes[(this->batch * to_.sheet.heads + this->head) / to_.group];
  }

  /// Raises one of the key head's magnitudes. Those that are not finite spoil only their own rows.
  FOVEA_INLINE void raise(float Magnitudes::* which, auto magnitude) const {
    if constexpr (std::is_same_v<T, __half>) {
      float most = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (const float each = magnitude(i); each < INFINITY) most = fmaxf(most, each);
      }
      const unsigned bits = __reduce_max_sync(kAllLanes, __float_as_uint(most));
      auto* known = reinterpret_cast<unsigned*>(&(magnitudes().*which));
      if (lane() == 0 && bits > __ldcg(known)) atomicMax(known, bits);
    }
  }

 private:
  const Target& to_;
  float idle_ = -INFINITY;

 public:
  int index, first_slot = 0;
  Run run{};
  /// If not, the block lies between two entries, and nothing reads it.
  bool used = true;
};

template <class T, int D>
__global__ void __launch_bounds__(kRowThreads)
    keys_kernel(const __grid_constant__ Target to, Source k, Source v, Keys keys, float scale) {
  using Block = SheetRows<T, D>;
  Block rows(to, kKeys);
  if (!rows.used) return;
  float biases[Block::Rows::kCount];
#pragma unroll
  for (int i = 0; i < Block::Rows::kCount; ++i) {
    int& token = rows.tokens[i];
    biases[i] = keys.bias != nullptr && token >= 0 ? keys.block_bias(rows.batch, 0)[token] : 0;
    if (biases[i] == -INFINITY) token = -1;
    rows.write_terms(i, biases[i], 0);
  }
  typename Block::Values key;
  typename Block::Values value;
  rows.load(key, k);
  rows.load(value, v);
  rows.write(0, key);
  rows.write(1, value);
  rows.raise(&Magnitudes::value_square, [&](int i) {
    const float most = rows.magnitudes().most_weight(Block::dot(key[i], key[i]), biases[i], scale);
    return Block::dot(value[i], value[i]) * most * most;
  });
}

struct Queries {
  Source q, out, d_out;
  LseView lse, d_lse;
  float* sums;
};

struct Gating {
  bool has_fine_gate;
  Source fine_gate, coarse;
  Destination d_gate, d_fine_gate;
  int tile_slots;
};

/// Writes the gates' gradients, and turns `d_out` into the gradient of the ungated result.
template <class T, int D>
FOVEA_INLINE void pass_gates(const Gating& gating, const SheetRows<T, D>& rows,
                             const typename Rows<D>::Values& out, typename Rows<D>::Values& d_out) {
  const auto own = [&](int i, int c) { return d_out[i].template get<T>(c); };
  rows.template store<T>(gating.d_fine_gate,
                         [&](int i, int c) { return own(i, c) * out[i].template get<T>(c); });
  if (gating.d_gate.exists()) {
    Channels<8> coarse[1];
    const int tile = rows.first_slot < rows.run.tokens ? rows.first_slot / gating.tile_slots : -1;
    gating.coarse.load<false>(coarse, rows.batch, rows.head,
                              [&](int) { return int2{tile, 8 * Rows<D>::unit()}; });
    rows.template store<T>(gating.d_gate,
                           [&](int i, int c) { return own(i, c) * coarse[0].get<T>(c); });
  }
  if (!gating.has_fine_gate) return;
  typename Rows<D>::Values gate;
  rows.load(gate, gating.fine_gate);
#pragma unroll
  for (int i = 0; i < Rows<D>::kCount; ++i) {
    const auto gated = [&](int c) { return own(i, c) * gate[i].template get<T>(c); };
#pragma unroll
    for (int c = 0; c < 8; c += 2) d_out[i].pairs[c / 2] = pack_pair<T>(gated(c), gated(c + 1));
  }
}

template <class T, int D>
__global__ void __launch_bounds__(kRowThreads)
    queries_kernel(const __grid_constant__ Target to, const __grid_constant__ Queries from,
                   const __grid_constant__ Gating gating) {
  using Block = SheetRows<T, D>;
  constexpr int kCount = Block::Rows::kCount;
  constexpr float kLift = std::is_same_v<T, __half> ? Magnitudes::kWeightExponent : 0;
  Block rows(to, kQueries);
  if (!rows.used) return;
  typename Block::Values q;
  typename Block::Values out;
  typename Block::Values d_out;
  rows.load(q, from.q);
  rows.load(out, from.out);
  rows.load(d_out, from.d_out);
  pass_gates(gating, rows, out, d_out);

  float deltas[kCount];
  float depths[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int& token = rows.tokens[i];
    const auto read = [&](const LseView& view) { return view.at(rows.batch, token, rows.head); };
    const float lse = token >= 0 ? read(from.lse) : -INFINITY;
    deltas[i] = Block::dot(d_out[i], out[i]);
    if (lse == -INFINITY) {  // The row has no keys, so not even a NaN may come from it.
      token = -1;
      q[i] = d_out[i] = {};
      deltas[i] = 0;
    } else if (from.d_lse.data != nullptr) {
      deltas[i] -= read(from.d_lse);
    }
    depths[i] = -lse * detail::kLog2E;
    rows.write_terms(i, kLift - lse * detail::kLog2E, deltas[i]);
  }
  rows.write(0, q);
  rows.write(1, d_out);
  const auto d_out_square = [&](int i) { return Block::dot(d_out[i], d_out[i]); };
  const auto if_d_out = [&](int i, float value) { return d_out_square(i) != 0 ? value : 0; };
  rows.raise(&Magnitudes::d_out_square, d_out_square);
  rows.raise(&Magnitudes::query_square, [&](int i) { return if_d_out(i, Block::dot(q[i], q[i])); });
  rows.raise(&Magnitudes::lse_depth, [&](int i) { return if_d_out(i, depths[i]); });
  rows.raise(&Magnitudes::delta, [&](int i) { return fabsf(deltas[i]); });

  if (from.sums == nullptr || rows.index == to.sheet.void_index()) return;
  auto* sums = reinterpret_cast<float4*>(from.sums + std::int64_t{rows.index} * kBlock * D);
#pragma unroll
  for (int i = 0; i < kBlock * D / 4; i += kRowThreads) sums[i + threadIdx.x] = {};
}

}  // namespace

void prepare(const Workspace& work, const detail::Task& task, const detail::BackwardArgs& args,
             const View& coarse, cudaStream_t stream) {
  const detail::Problem& problem = task.problem;
  const detail::Shape& shape = problem.q;
  if (work.magnitudes != nullptr) {
    check(cudaMemsetAsync(work.magnitudes, 0, shape.batch * problem.kv.heads * sizeof(Magnitudes),
                          stream),
          "clearing the magnitudes");
  }
  const auto target = [&](Side side) {
    const Sheet& sheet = work.sheets[side];
    return Target{sheet, work.entries, work.slots.tokens, work.magnitudes,
                  sheet.heads / work.sheets[kKeys].heads};
  };
  const auto source = [&](const View& view) { return Source(view, shape); };
  const View& fine_gate = task.sparse.fine_gate;
  with_sparse_type_and_head_dim(problem.kv, [&]<class T, int D>() {
    launch(queries_kernel<T, D>, work.sheets[kQueries].void_index() + 1, kRowThreads, 0, stream,
           target(kQueries),
           Queries{source(task.args.q), source(args.out), source(args.d_out), args.lse, args.d_lse,
                   work.query_sums},
           Gating{fine_gate.data != nullptr, source(fine_gate), source(coarse),
                  Destination(args.d_gate, shape.head_dim),
                  Destination(args.d_fine_gate, shape.head_dim), work.slots.tile_blocks * kBlock});
    launch(keys_kernel<T, D>, work.sheets[kKeys].void_index() + 1, kRowThreads, 0, stream,
           target(kKeys), source(task.keys.k), source(task.keys.v), work.keys,
           problem.scale * detail::kLog2E);
  });
}

}  // namespace fovea::cuda::backward

#include "cpu/backward/coarse.hpp"

#include "cpu/route/route.hpp"

namespace fovea::cpu {
namespace {

/// A head's means as the coarse term's keys and values, and their gradients.
class CoarseHead {
 public:
  static std::size_t floats(std::int64_t blocks, int width) { return blocks * (1 + 2 * width); }

  CoarseHead(const Backward& pass, std::int64_t batch, std::int64_t head, float* scratch)
      : pass_(pass),
        problem_(pass.task.problem),
        batch_(batch),
        head_(head),
        blocks_(problem_.sparse.key_blocks(problem_.kv.tokens)),
        width_(pass.prepared.means.width()),
        channels_(static_cast<int>(problem_.q.head_dim)),
        weights_(scratch, blocks_),
        d_keys_(scratch + blocks_),
        d_values_(d_keys_ + blocks_ * width_) {
    std::fill_n(scratch, floats(blocks_, width_), 0.0F);
  }

  /// For a job that is a whole block of queries.
  void add(const TileJob& job) {
    const Prepared& prepared = pass_.prepared;
    const Routing routing{.args = pass_.task.sparse,
                          .means = prepared.means,
                          .clusters = prepared.clusters,
                          .route = {},
                          .scores = weights_,
                          .spare = {}};
    const float scale = 1 / std::sqrt(static_cast<float>(channels_));
    const Row query = mean_query(job, problem_.kv.dtype);
    score_blocks(job, routing, query, scale);
    const Row coarse = coarse_attention(job, routing);
    const Row d_coarse = pass_through_gate(job, coarse);
    const float delta = dot(d_coarse.data(), coarse.data(), width_);
    softmax(weights_);

    Row d_query{};
    const float* keys = prepared.means.keys(batch_, head_);
    const float* values = prepared.means.values(batch_, head_);
    for (std::int64_t block = 0, at = 0; block < blocks_; ++block, at += width_) {
      const float weight = weights_[block];
      const float d_score = weight * (dot(d_coarse.data(), values + at, width_) - delta) * scale;
      add_scaled(d_values_ + at, d_coarse.data(), weight, width_);
      add_scaled(d_keys_ + at, query.data(), d_score, width_);
      add_scaled(d_query.data(), keys + at, d_score, width_);
    }
    const float share = 1 / static_cast<float>(job.count);
    for (int i = 0; i < job.count; ++i) {
      add_scaled(pass_.sums.dq(job.query(i)), d_query.data(), share, width_);
    }
  }

  /// Shares each mean's gradient out among its tokens.
  void close() const {
    const int size = problem_.sparse.key_block_size;
    for (std::int64_t block = 0; block < blocks_; ++block) {
      const int count = pass_.prepared.key_slots.filled(block * size, size);
      const float share = 1 / static_cast<float>(count);
      for (int i = 0; i < count; ++i) {
        const Place slot{batch_, block * size + i, head_};
        add_scaled(pass_.sums.dk(slot), d_keys_ + block * width_, share, width_);
        add_scaled(pass_.sums.dv(slot), d_values_ + block * width_, share, width_);
      }
    }
  }

 private:
  static void softmax(std::span<float> scores) {
    const float top = std::ranges::max(scores);
    float sum = 0;
    for (float& score : scores) {
      score = std::exp(score - top);
      sum += score;
    }
    for (float& weight : scores) weight /= sum;
  }

  /// Writes the gate's gradient, and returns that of the block's `coarse` term.
  [[nodiscard]] Row pass_through_gate(const TileJob& job, const Row& coarse) const {
    const detail::BackwardArgs& args = pass_.args;
    Row d_coarse{};
    Row d_out;
    Row gate;
    for (int i = 0; i < job.count; ++i) {
      const Place query = job.query(i);
      load_row(args.d_out, query, channels_, d_out.data());
      load_row(pass_.task.sparse.gate, query, channels_, gate.data());
      for (int c = 0; c < channels_; ++c) {
        d_coarse[c] += d_out[c] * gate[c];
        d_out[c] *= coarse[c];
      }
      if (args.d_gate.data != nullptr) store_row(args.d_gate, query, channels_, d_out.data());
    }
    return d_coarse;
  }

  const Backward& pass_;
  const detail::Problem& problem_;
  std::int64_t batch_, head_, blocks_;
  int width_, channels_;
  /// One query's scores, and then its weights.
  std::span<float> weights_;
  float *d_keys_, *d_values_;
};

}  // namespace

std::size_t coarse_scratch_bytes(const detail::Problem& problem) {
  if (!problem.sparse.coarse) return 0;
  return CoarseHead::floats(problem.sparse.key_blocks(problem.kv.tokens),
                            BlockMeans(problem, nullptr).width()) *
         sizeof(float);
}

void differentiate_coarse(const Backward& pass, std::int64_t batch, std::int64_t kv_head,
                          void* scratch) {
  const detail::Problem& problem = pass.task.problem;
  // A router's jobs are whole blocks, whatever their size.
  detail::Problem routed = problem;
  routed.sparse.routes_only = true;
  const Tiling tiling(routed);
  const std::int64_t jobs = problem.q.heads / problem.kv.heads * tiling.per_head();
  const std::int64_t first = (batch * problem.kv.heads + kv_head) * jobs;
  CoarseHead head(pass, batch, kv_head, static_cast<float*>(scratch));
  for (std::int64_t index = first; index < first + jobs; ++index) {
    head.add(tiling.job(index, problem, pass.task.args, pass.prepared.storage,
                        pass.prepared.query_slots));
  }
  head.close();
}

}  // namespace fovea::cpu

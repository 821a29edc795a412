#include "cpu/prepare/pool.hpp"

#include "cpu/prepare/prepared.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

class Mean {
 public:
  explicit Mean(int channels) : channels_(channels) {}

  void add(const detail::View& view, Place place, float weight = 1) {
    Row row;
    load_input(view, place, channels_, row.data());
#pragma omp simd
    for (int c = 0; c < channels_; ++c) sums_[c] += weight * row[c];
    total_ += weight;
  }

  [[nodiscard]] Row rounded(DType dtype) const {
    const float total = std::max(total_, 1.0F);
    Row mean{};
    with_codec(dtype, [&]<class Codec>(Codec) {
      for (int c = 0; c < channels_; ++c) mean[c] = Codec::decode(Codec::encode(sums_[c] / total));
    });
    return mean;
  }

 private:
  Row sums_{};
  int channels_;
  float total_ = 0;
};

/// Calls `use` with the number of each `kBlock` slots that a block of the routes has.
void for_each_part(const Packing& packing, std::int64_t block, auto use) {
  const int span = packing.sparse.key_block_size / kBlock;
  const std::int64_t end = std::min((block + 1) * span, packing.storage.key_blocks);
  for (std::int64_t part = block * span; part < end; ++part) use(part);
}

int count_keys(const Packing& packing, std::int64_t batch, std::int64_t block) {
  int count = 0;
  for_each_part(packing, block,
                [&](std::int64_t part) { count += present_keys(packing.biases(batch, part)); });
  return count;
}

/// The `token` of `block` counts the routes' blocks. The largest of its `weights`, if it has any,
/// is 1.
Row mean_of_block(const Packing& packing, const detail::View& view, Place block, DType dtype,
                  const float* weights = nullptr) {
  Mean mean(static_cast<int>(packing.format.head_dim));
  for_each_part(packing, block.token, [&](std::int64_t part) {
    const Biases& biases = packing.biases(block.batch, part);
    for (int i = 0; i < kBlock; ++i) {
      if (biases[i] == -kInfinity) continue;
      const Place slot{block.batch, part * kBlock + i, block.head};
      packing.prefetch_after(view, slot);
      mean.add(view, {block.batch, packing.token(slot), block.head},
               weights != nullptr ? weights[i] : 1);
    }
  });
  return mean.rounded(dtype);
}

}  // namespace

BlockMeans::BlockMeans(const detail::Problem& problem, void* buffer)
    : data_(static_cast<float*>(buffer)),
      batch_(problem.kv.batch),
      heads_(problem.sparse.means ? problem.kv.heads : 0),
      blocks_(problem.sparse.key_blocks(problem.kv.tokens)),
      width_(detail::round_up(static_cast<int>(problem.kv.head_dim), kPanel)),
      has_values_(
          !problem.sparse.routes_only &&
          (problem.sparse.coarse || problem.sparse.proxies == detail::Sparsity::Proxies::kMeans)),
      head_stride_(((has_values_ ? 2 : 1) * blocks_ + 1) * width_) {}

std::size_t BlockMeans::bytes() const { return batch_ * heads_ * head_stride_ * sizeof(float); }

detail::View BlockMeans::view(float* first) const {
  return {.data = first,
          .dtype = DType::kFloat32,
          .batch_stride = heads_ * head_stride_,
          .token_stride = width_,
          .head_stride = head_stride_};
}

void BlockMeans::compute(const Packing& packing, const float* weights) const {
  const std::int64_t heads = batch_ * heads_;
#pragma omp parallel if (heads * blocks_ * kBlock * width_ >= kLeastSharedWork)
  {
#pragma omp for
    for (std::int64_t i = 0; i < heads * blocks_; ++i) {
      const Place block{
          .batch = i / heads_ / blocks_, .token = i / heads_ % blocks_, .head = i % heads_};
      const std::int64_t first =
          ((block.batch * heads_ + block.head) * blocks_ + block.token) * kBlock;
      const float* own = weights != nullptr ? weights + first : nullptr;
      const auto write = [&](const detail::View& view, DType rounding, float* means) {
        std::copy_n(mean_of_block(packing, view, block, rounding, own).begin(), width_,
                    means + block.token * width_);
      };
      const DType dtype = packing.format.dtype;
      write(packing.args.k, packing.sparse.centred ? DType::kFloat32 : dtype,
            keys(block.batch, block.head));
      if (has_values_) write(packing.args.v, dtype, values(block.batch, block.head));
    }
    if (packing.sparse.centred) {
#pragma omp for
      for (std::int64_t i = 0; i < heads; ++i) centre_keys(packing, i / heads_, i % heads_);
    }
    if (packing.sparse.variances) {
#pragma omp for
      for (std::int64_t i = 0; i < heads; ++i) write_variances(packing, i / heads_, i % heads_);
    }
  }
}

void BlockMeans::centre_keys(const Packing& packing, std::int64_t batch, std::int64_t head) const {
  float* means = keys(batch, head);
  std::array<double, kMaxChannels> centre{};
  for (std::int64_t block = 0; block < blocks_; ++block) {
    const double share =
        count_keys(packing, batch, block) / static_cast<double>(packing.format.tokens);
    for (int c = 0; c < width_; ++c) centre[c] += share * means[block * width_ + c];
  }
  std::ranges::replace_if(centre, [](double x) { return !std::isfinite(x); }, 0);
  with_codec(packing.format.dtype, [&]<class Codec>(Codec) {
    for (std::int64_t i = 0; i < blocks_ * width_; ++i) {
      means[i] = Codec::decode(Codec::encode(static_cast<float>(means[i] - centre[i % width_])));
    }
  });
}

void BlockMeans::write_variances(const Packing& packing, std::int64_t batch,
                                 std::int64_t head) const {
  // In double, a large mean does not cancel the variance.
  std::array<double, kMaxChannels> sums{};
  std::array<double, kMaxChannels> squares{};
  double count = 0;
  for (std::int64_t block = 0; block < blocks_; ++block) {
    if (present_keys(packing.biases(batch, block)) == 0) continue;
    const float* key = keys(batch, head) + block * width_;
    for (int c = 0; c < width_; ++c) {
      sums[c] += key[c];
      squares[c] += double{key[c]} * key[c];
    }
    ++count;
  }
  count = std::max(count, 1.0);
  for (int c = 0; c < width_; ++c) {
    const double mean = sums[c] / count;
    variances(batch, head)[c] = static_cast<float>(std::max(squares[c] / count - mean * mean, 0.0));
  }
}

Row mean_query(const TileJob& job, DType dtype) {
  Mean mean(job.head_dim());
  for (int i = 0; i < job.count; ++i) {
    job.prefetch_after(job.args.q, i);
    mean.add(job.args.q, job.query(i));
  }
  return mean.rounded(dtype);
}

void pool_blocks(const detail::Task& task) {
  const KvFormat& format = task.problem.kv;
  const detail::View& means = task.sparse.means;
  const Prepared prepared(task.problem, task.keys.prepared);
  const Packing packing{format, task.keys, prepared.storage, task.problem.sparse,
                        prepared.key_slots};
  place_keys(packing);
  const std::int64_t blocks = packing.sparse.key_blocks(format.tokens);
#pragma omp parallel for if (format.heads * format.tokens * format.head_dim >= kLeastSharedWork)
  for (std::int64_t i = 0; i < format.batch * blocks; ++i) {
    Place block{.batch = i / blocks, .token = i % blocks, .head = 0};
    task.sparse.counts.store(block.batch, block.token,
                             count_keys(packing, block.batch, block.token));
    for (; block.head < format.heads; ++block.head) {
      Row mean = mean_of_block(packing, task.keys.k, block, DType::kFloat32);
      if (packing.sequence(block.batch).length < 0) mean.fill(kNaN);
      store_row(means, block, static_cast<int>(format.head_dim), mean.data());
    }
  }
}

}  // namespace fovea::cpu

// Between routes and the caller's forms of them: reads a pattern, and writes what `route` returns.
#include "cuda/prepare/key_bits.cuh"
#include "cuda/stages.hpp"

namespace fovea::cuda {
namespace {

using detail::PatternView;

/// A thread block is one warp, and has one row.
struct Row {
  int batch, head, block;

  FOVEA_INLINE Row(int blocks, int heads)
      : batch(static_cast<int>(blockIdx.x / blocks / heads)),
        head(static_cast<int>(blockIdx.x / blocks % heads)),
        block(static_cast<int>(blockIdx.x % blocks)) {}
};

struct Sight {
  Keys keys;
  int queries, heads;
  bool causal;

  Sight(const detail::Problem& problem, const Keys& of_call)
      : keys(of_call),
        queries(static_cast<int>(problem.q.tokens)),
        heads(static_cast<int>(problem.q.heads)),
        causal(problem.causal) {}

  /// No query of the row sees a key from here on.
  [[nodiscard]] FOVEA_INLINE int end(const Row& row) const {
    const KeySpan span = keys.span(row.batch);
    const int later_queries = max(queries - (row.block + 1) * kBlock, 0);
    return causal ? min(span.end, span.length - later_queries) : span.end;
  }
};

/// One row of the caller's pattern, in its own blocks.
class PatternRow {
 public:
  FOVEA_INLINE PatternRow(const PatternView& pattern, std::int64_t offset, int columns)
      : pattern_(pattern), offset_(offset) {
    if (pattern.format != PatternFormat::kBsr) return;
    const auto* offsets = static_cast<const std::int32_t*>(pattern.data) + offset;
    begin_ = offsets[0];
    end_ = offsets[pattern.row_stride];
    bool bad = begin_ < 0 || end_ < begin_ || end_ > pattern.index_count || end_ - begin_ > columns;
    for (std::int64_t i = begin_ + lane(); !bad && i < end_; i += kWarp) {
      bad = index(i) >= columns || index(i) <= (i == begin_ ? -1 : index(i - 1));
    }
    malformed_ = any_lane(bad);
  }

  [[nodiscard]] FOVEA_INLINE bool malformed() const { return malformed_; }

  [[nodiscard]] FOVEA_INLINE bool has(int column) const {
    const std::int64_t step = pattern_.column_stride;
    if (pattern_.format == PatternFormat::kMask) {
      return static_cast<const std::uint8_t*>(pattern_.data)[offset_ + column * step] != 0;
    }
    if (pattern_.format == PatternFormat::kBits) {
      const auto* words = static_cast<const std::uint32_t*>(pattern_.data) + offset_;
      return Routes::has(words + column / 32 * step, column % 32);
    }
    if (malformed_) return false;
    std::int64_t low = begin_;
    for (std::int64_t high = end_; low < high;) {
      const std::int64_t middle = (low + high) / 2;
      if (index(middle) < column) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < end_ && index(low) == column;
  }

 private:
  [[nodiscard]] FOVEA_INLINE int index(std::int64_t i) const {
    return pattern_.indices[i * pattern_.index_stride];
  }

  const PatternView& pattern_;
  std::int64_t offset_, begin_ = 0, end_ = 0;
  bool malformed_ = false;
};

/// A block of the pattern is `span` blocks of the routes, each way.
__global__ void __launch_bounds__(kWarp)
    read_kernel(const __grid_constant__ PatternView pattern, int span, Sight sight, Routes routes) {
  const Row row(routes.query_blocks, sight.heads);
  const PatternRow given(pattern, pattern.row_offset(row.batch, row.head, row.block / span),
                         ceil_div(routes.key_blocks, span));
  const int end = sight.end(row);
  int count = 0;
  for (int word = 0; word < routes.words(); ++word) {
    const int block = word * kWarp + lane();
    const bool chosen = block < routes.key_blocks && given.has(block / span);
    const unsigned bits = __ballot_sync(kAllLanes, chosen);
    count += __popc(__ballot_sync(kAllLanes, chosen && block * kBlock < end));
    if (lane() == 0) routes.row_bits(blockIdx.x)[word] = bits;
  }
  if (lane() == 0) routes.counts[blockIdx.x] = given.malformed() ? Routes::kMalformed : count;
}

__global__ void __launch_bounds__(kWarp)
    write_kernel(Routes routes, int query_span, int key_span, std::uint8_t* to) {
  const int rows = ceil_div(routes.query_blocks, query_span);
  const int columns = ceil_div(routes.key_blocks, key_span);
  const std::uint32_t* bits =
      routes.row_bits(blockIdx.x / rows * routes.query_blocks + blockIdx.x % rows * query_span);
  for (int column = lane(); column < columns; column += kWarp) {
    to[std::int64_t{blockIdx.x} * columns + column] = Routes::has(bits, column * key_span) ? 1 : 0;
  }
}

__global__ void __launch_bounds__(kWarp) unseen_kernel(Sight sight, std::uint8_t* visited) {
  const Row row(ceil_div(sight.queries, kBlock), sight.heads);
  const int end = sight.end(row);
  for (int block = 0; block < sight.keys.blocks; ++block) {
    const int first =
        __ffsll(static_cast<long long>(KeyBits(sight.keys, row.batch, block).present));
    const bool seen = first != 0 && block * kBlock + first <= end;
    if (!seen && lane() == 0) visited[std::int64_t{blockIdx.x} * sight.keys.blocks + block] = 0;
  }
}

}  // namespace

void find_routes(const detail::PatternRouter& /*router*/, const RoutedWorkspace& work,
                 const detail::Task& task, cudaStream_t stream) {
  const detail::Problem& problem = work.slotted;
  const Routes& routes = work.routing.routes;
  launch(read_kernel, problem.q.batch * problem.q.heads * routes.query_blocks, kWarp, 0, stream,
         task.sparse.pattern, problem.sparse.key_block_size / kBlock, Sight(problem, work.kv.keys),
         routes);
}

void write_routes(const detail::Problem& problem, const Routes& routes, std::uint8_t* to,
                  cudaStream_t stream) {
  const int query_span = problem.sparse.query_block_size / kBlock;
  launch(write_kernel,
         problem.q.batch * problem.q.heads * ceil_div(routes.query_blocks, query_span), kWarp, 0,
         stream, routes, query_span, problem.sparse.key_block_size / kBlock, to);
}

void clear_unseen(const detail::Problem& problem, const Keys& keys, std::uint8_t* visited,
                  cudaStream_t stream) {
  const detail::Shape& q = problem.q;
  launch(unseen_kernel, q.batch * q.heads * ceil_div<std::int64_t>(q.tokens, kBlock), kWarp, 0,
         stream, Sight(problem, keys), visited);
}

}  // namespace fovea::cuda

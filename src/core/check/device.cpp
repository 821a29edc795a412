// The checks of FOVEA_CHECK=1.
#include <cstdlib>

#include "core/call.hpp"

namespace fovea::detail {
namespace {

bool enabled() {
  const char* value = std::getenv("FOVEA_CHECK");
  return value != nullptr && std::string_view(value) == "1";
}

/// A host copy of the span of an int32 tensor, taken in one transfer.
class HostCopy {
 public:
  bool read(const Engine& engine, const Tensor& tensor, Queue queue) {
    if (is_empty(tensor)) return true;
    stride_ = stride_of(tensor, tensor.rank - 1);
    std::int64_t last = 0;
    for (int axis = 0; axis < tensor.rank; ++axis) {
      const std::int64_t reach = stride_of(tensor, axis) * (tensor.shape[axis] - 1);
      (reach < 0 ? first_ : last) += reach;
    }
    values_.resize(last - first_ + 1);
    return engine.read(values_.data(), static_cast<const std::int32_t*>(tensor.data) + first_,
                       values_.size() * sizeof(std::int32_t), queue);
  }

  [[nodiscard]] std::int32_t at_offset(std::int64_t offset) const {
    return values_[offset - first_];
  }
  /// Along the last axis.
  std::int64_t operator[](std::int64_t index) const { return at_offset(index * stride_); }

 private:
  std::int64_t first_ = 0, stride_ = 0;
  std::vector<std::int32_t> values_;
};

void check_row(const PatternView& view, const HostCopy& indptr, const HostCopy& indices,
               std::int64_t batch, std::int64_t head, int block, int key_blocks) {
  const auto row = [=] {
    return concat("query block ", block, " of batch entry ", batch, ", head ", head);
  };
  const std::int64_t offset = view.row_offset(batch, head, block);
  const std::int64_t begin = indptr.at_offset(offset);
  const std::int64_t end = indptr.at_offset(offset + view.row_stride);
  if (begin < 0 || end < begin || end > view.index_count) {
    fail("indptr has offsets ", begin, " and ", end, " for ", row().c_str(),
         "; they must not decrease, and must lie from 0 to the length of indices, ",
         view.index_count);
  }
  std::int64_t previous = -1;
  for (std::int64_t i = begin; i < end; ++i) {
    const std::int64_t index = indices[i];
    if (index < 0 || index >= key_blocks) {
      fail("indices[", i, "] is ", index, ", in ", row().c_str(),
           "; it must be at least 0 and below the ", "number of key blocks, ", key_blocks);
    }
    if (index <= previous) {
      fail("indices[", i, "] is ", index, " after ", previous, ", in ", row().c_str(),
           "; a row's indices must be strictly increasing");
    }
    previous = index;
  }
}

void check_offsets(Name name, const HostCopy& offsets, std::int64_t batch, Name owner,
                   std::int64_t tokens) {
  for (std::int64_t i = 0; i <= batch; ++i) {
    if (offsets[i] < 0 || offsets[i] > tokens) {
      fail(name, "[", i, "] is ", offsets[i], "; expected 0 to the tokens of ", owner, ", ",
           tokens);
    }
    if (i > 0 && offsets[i] < offsets[i - 1]) {
      fail(name, "[", i, "] is ", offsets[i], " after ", offsets[i - 1],
           "; offsets must not decrease");
    }
  }
}

void check_spans(Name name, const HostCopy& offsets, std::int64_t batch, Name limit,
                 std::int64_t longest) {
  for (std::int64_t i = 0; i < batch; ++i) {
    if (offsets[i + 1] - offsets[i] > longest) {
      fail(name, " gives request ", i, " ", offsets[i + 1] - offsets[i], " tokens but ", limit,
           " is ", longest, "; it must cover the longest request");
    }
  }
}

/// `holder` has `room` for the request's keys.
void check_length(std::int64_t request, std::int64_t length, std::int64_t longest,
                  const char* holder, std::int64_t room) {
  if (length < 0 || length > longest) {
    fail("kv_lengths[", request, "] is ", length, "; expected 0 to max_kv_len, ", longest);
  }
  if (length > room) {
    fail("kv_lengths[", request, "] is ", length, "; its ", holder, " holds at most ", room,
         " keys");
  }
}

void check_pages(const Tensor& table, const HostCopy& entries, std::int64_t request,
                 std::int64_t length, const Shape& pool) {
  const bool apart = table.rank == 3;
  for (int half = 0; half < (apart ? 2 : 1); ++half) {
    const std::int64_t row = request * stride_of(table, 0) + half * stride_of(table, 1);
    for (std::int64_t column = 0; column < ceil_div(length, pool.tokens); ++column) {
      const std::int32_t page = entries.at_offset(row + column * stride_of(table, table.rank - 1));
      if (page >= 0 && page < pool.batch) continue;
      const char* const middle = half == 0 ? ", 0, " : ", 1, ";
      fail("block_table[", request, apart ? middle : ", ", column, "] is ", page,
           "; it must be at least 0 and below the number of pages, ", pool.batch);
    }
  }
}

void check_requests(const Engine& engine, const Problem& problem, const Requests& requests,
                    const HostCopy* lengths, Queue queue) {
  HostCopy offsets;
  if (!offsets.read(engine, requests.cu_seqlens_q, queue)) return;
  const std::int64_t batch = problem.q.batch;
  const Shape& pool = problem.sequences.pool;
  check_offsets({"cu_seqlens_q"}, offsets, batch, {"q"}, problem.sequences.query_tokens);
  check_spans({"cu_seqlens_q"}, offsets, batch, {"max_q_len"}, requests.max_q_len);

  if (HostCopy keys; requests.cu_seqlens_k && keys.read(engine, *requests.cu_seqlens_k, queue)) {
    check_offsets({"cu_seqlens_k"}, keys, batch, {"k"}, pool.tokens);
    if (lengths == nullptr)
      check_spans({"cu_seqlens_k"}, keys, batch, {"max_kv_len"}, requests.max_kv_len);
    for (std::int64_t i = 0; lengths != nullptr && i < batch; ++i) {
      check_length(i, (*lengths)[i], requests.max_kv_len, "span in cu_seqlens_k",
                   keys[i + 1] - keys[i]);
    }
  }
  if (HostCopy entries;
      requests.pages && entries.read(engine, requests.pages->block_table, queue)) {
    const Tensor& table = requests.pages->block_table;
    const std::int64_t room = std::min(shape_of(table).back(), kMaxTokens) * pool.tokens;
    std::int64_t total = 0;
    for (std::int64_t i = 0; i < batch; ++i) {
      check_length(i, (*lengths)[i], requests.max_kv_len, "row of block_table", room);
      check_pages(table, entries, i, (*lengths)[i], pool);
      total += (*lengths)[i];
    }
    if (const std::int64_t most = requests.pages->total_kv_len.value_or(total); total > most) {
      fail("kv_lengths adds up to ", total, " but total_kv_len is ", most, "; it must cover them");
    }
  }
}

/// Only a BSR pattern can be malformed.
void check_pattern(const Engine& engine, const Problem& problem, const BlockPattern& pattern,
                   Queue queue) {
  if (!pattern.indices) return;
  HostCopy indptr;
  HostCopy indices;
  if (!indptr.read(engine, pattern.blocks, queue)) return;
  if (!indices.read(engine, *pattern.indices, queue)) return;
  const PatternView view = pattern_view(pattern, problem.q.heads);
  const int query_blocks = problem.sparse.query_blocks(problem.q.tokens);
  const int key_blocks = problem.sparse.key_blocks(problem.kv.tokens);
  for (std::int64_t batch = 0; batch < problem.q.batch; ++batch) {
    for (std::int64_t head = 0; head < problem.q.heads; head += view.heads_per_pattern) {
      for (int block = 0; block < query_blocks; ++block) {
        check_row(view, indptr, indices, batch, head, block, key_blocks);
      }
    }
  }
}

}  // namespace

void check_device_data(const Engine& engine, const Problem& problem, const Inputs& inputs,
                       Queue queue) {
  const auto& kv_lengths = inputs.kv_lengths;
  if (!(kv_lengths || inputs.requests || inputs.pattern) || !enabled()) return;
  HostCopy lengths;
  if (kv_lengths && !lengths.read(engine, *kv_lengths, queue)) return;
  if (inputs.requests) {
    return check_requests(engine, problem, *inputs.requests, kv_lengths ? &lengths : nullptr,
                          queue);
  }
  for (std::int64_t batch = 0; kv_lengths && batch < problem.kv.batch; ++batch) {
    if (lengths[batch] < 0 || lengths[batch] > problem.kv.tokens) {
      fail("kv_lengths[", batch, "] is ", lengths[batch], "; expected 0 to ", problem.kv.tokens);
    }
  }
  if (inputs.pattern) check_pattern(engine, problem, *inputs.pattern, queue);
}

void check_device_header(const Engine& engine, const KvFormat& format, const void* prepared,
                         Queue queue) {
  std::array<std::byte, sizeof(KvFormat)> header{};
  if (!enabled() || !engine.read(header.data(), prepared, header.size(), queue)) return;
  KvFormat found = read_kv_format(header);
  if (buffers_of(found.backend) == buffers_of(format.backend)) found.backend = format.backend;
  if (found != format) {
    fail("prepared holds another format than the plan was made for; plan with the format of ",
         "this buffer");
  }
}

}  // namespace fovea::detail

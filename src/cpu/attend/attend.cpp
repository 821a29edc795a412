// Dense attention over prepared keys and values.
#include <omp.h>

#include <cstring>
#include <new>

#include "cpu/attend/loop.hpp"
#include "cpu/stages.hpp"

namespace fovea::cpu {
namespace {

void run_tile(const TileJob& job, Loop& loop) {
  if (job.count == 0) return;
  const bool foreign = job.args.check_header &&
                       std::memcmp(job.args.prepared, &job.problem.kv, sizeof(KvFormat)) != 0;
  if (foreign || !job.has_valid_length()) return reject_tile(job);
  loop.open(job);
  loop.visit(job, RangeWalk(job, job.layout.value_coding == Coding::kFp8 ? 2 * kBlock : kBlock));
  loop.close(job);
}

}  // namespace

std::int64_t tile_count(const detail::Problem& problem) { return Tiling(problem).count(); }

std::size_t scratch_bytes_per_thread() { return sizeof(Loop); }

void attend_tiles(const detail::Problem& problem, const Kernel& kernel, int threads,
                  const detail::AttendArgs& args) {
  if (!fill_unowned_rows(problem, args)) return;
  const KvLayout layout(problem.kv);
  const Tiling tiling(problem);
#pragma omp parallel num_threads(threads)
  {
    Loop& loop = *new (static_cast<Loop*>(args.scratch) + omp_get_thread_num()) Loop(kernel);
#pragma omp for schedule(dynamic) nowait
    for (std::int64_t index = 0; index < tiling.count(); ++index) {
      run_tile(tiling.job(index, problem, args, layout), loop);
    }
  }
}

}  // namespace fovea::cpu

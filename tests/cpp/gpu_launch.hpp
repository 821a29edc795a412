// Seeded GPU calls, and the tiles that each thread block takes, found by the kernels' own code.
#pragma once

#include <initializer_list>
#include <random>
#include <vector>

#include "cuda/sm80/kernels.hpp"
#include "cuda/sm90/schedule.hpp"

namespace fovea::test {

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  int between(int least, int most) {
    return least + static_cast<int>(engine_() % (most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }
  /// Half of these lie next to a multiple of the block.
  int tokens(int most) {
    const int any = between(1, most);
    return one_in(2) ? any : detail::round_up(any, detail::kBlock) + between(-1, 1);
  }

 private:
  std::mt19937 engine_;
};

/// What a thread block does in one round: it walks the keys of `whole` for the rows of `own`.
struct Work {
  cuda::Tile whole, own;
};

/// A call on a GPU of either family.
struct GpuLaunch {
  detail::Problem problem;
  /// Of each batch entry.
  std::vector<int> queries;
  /// The most rows that a thread block computes, and the blocks of keys to a step.
  int rows = 0, step_blocks = 0;
  cuda::Schedule schedule{};
  /// [thread block][round]
  std::vector<std::vector<Work>> work;

  GpuLaunch(Dice& dice, cuda::Variant variant, int most_queries, int most_heads) {
    const bool routed = variant == cuda::Variant::kRouted;
    const bool splits = !routed && variant != cuda::Variant::kSkip;
    draw_problem(dice, routed, most_queries, most_heads);

    using enum cuda::Numbers;
    cuda::Kernel kernel{dice.among({kBf16, kInt8Fp8, kInt8Fp16}),
                        dice.among({64, 128, 128, 256, 512}), variant};
    kernel.head_dim = std::min(kernel.head_dim, cuda::sm90::widest_head(kernel.numbers, variant));
    const bool hopper = !dice.one_in(4);
    const auto sm90 = cuda::sm90::tiling_of(kernel);
    const auto sm80 = cuda::sm80::tiling_of(kernel);
    rows = (hopper ? sm90.groups : sm80.parts) * detail::kBlock;
    step_blocks = hopper ? sm90.blocks : sm80.blocks;
    const cuda::Division division{.tile_rows = rows,
                                  .slices = kernel.head_dim >= 256 ? dice.between(1, 2) : 1,
                                  .splits = splits && dice.one_in(3) ? dice.between(2, 7) : 1};
    const cuda::Requests requests = list_requests(division);
    schedule = hopper ? cuda::sm90::persistent_schedule(problem, division, requests, sm90,
                                                        dice.among({2, 7, 16, 78, 114, 132}))
                      : cuda::schedule_of(problem, division, requests);

    work.resize(schedule.clusters * schedule.cluster_size);
    if (hopper && routed) {
      // After its first, a thread block takes the next tile whenever it is ready.
      for (int number = 0; number < schedule.tiles; ++number) {
        const cuda::Tile tile = schedule.routed_tile(number);
        const int block =
            number < schedule.clusters ? number : dice.between(1, schedule.clusters) - 1;
        work.at(block).push_back({tile, tile});
      }
      return;
    }
    for (unsigned block = 0; block < work.size(); ++block) {
      // Only Hopper's thread blocks stay for more rounds.
      for (int round = 0; (hopper || round == 0) && schedule.has_tile(block, round); ++round) {
        const cuda::Tile tile = schedule.tile(block, round);
        work[block].push_back({tile, tile});
        if (hopper && sm90.clusters) schedule.keep_own_rows(block, round, work[block].back().own);
      }
    }
  }

 private:
  void draw_problem(Dice& dice, bool routed, int most_queries, int most_heads) {
    const int batch = dice.between(1, 3);
    const int kv_heads = dice.between(1, most_heads);
    problem.q = {.batch = batch,
                 .tokens = dice.tokens(dice.one_in(3) ? 200 : most_queries),
                 .heads = kv_heads * dice.between(1, std::min(most_heads, 3))};
    problem.kv.heads = kv_heads;
    problem.causal = dice.one_in(4);
    queries.assign(batch, static_cast<int>(problem.q.tokens));
    if (routed) return;
    if (dice.one_in(4)) problem.window.left = dice.tokens(400) - 1;
    if (dice.one_in(5) && !problem.causal) problem.window.right = dice.tokens(400) - 1;
    if (!dice.one_in(5)) return;
    problem.sequences.kind = detail::Sequences::Kind::kPacked;
    for (int& count : queries) {
      count = dice.one_in(5) ? 0 : std::min(count, dice.tokens(count));
      problem.sequences.query_tokens += count;
    }
  }

  /// What `route_requests` writes on the device.
  cuda::Requests list_requests(const cuda::Division& division) {
    if (!problem.sequences.ragged()) return {};
    int origin = 0;
    for (const int count : queries) {
      const int tiles = detail::ceil_div(count, division.tile_rows);
      requests_.push_back({origin, count, static_cast<int>(owners_.size()), tiles});
      owners_.insert(owners_.end(), tiles, static_cast<int>(requests_.size()) - 1);
      origin += count;
    }
    // Too small a bound cuts tiles off here, and their rows are then found uncovered.
    owners_.resize(division.row_tiles(problem), cuda::Requests::kNoOwner);
    return {requests_.data(), owners_.data(), static_cast<int>(owners_.size())};
  }

  std::vector<cuda::Request> requests_;
  std::vector<int> owners_;
};

}  // namespace fovea::test

// The GPU's own team, with a thread for each lane.

#include <gtest/gtest.h>

#include <atomic>
#include <barrier>
#include <deque>

#include "backend/cuda/kernels/team.h"

namespace bevatron::cuda {
namespace {

struct Block {
  explicit Block(int count) : lanes(count), all(count), words(count) {
    for (int warp = 0; warp < count / kWarp; ++warp) warps.emplace_back(kWarp);
  }

  int lanes;
  std::barrier<> all;
  std::deque<std::barrier<>> warps;
  std::vector<uint32_t> words;
  TeamBoard board{};
};

struct ThreadLane {
  int index() const { return lane; }
  int team_size() const { return block->lanes; }
  void barrier() const { block->all.arrive_and_wait(); }
  TeamBoard& board() const { return block->board; }

  uint32_t swap(uint32_t word, int distance) const {
    std::barrier<>& warp = block->warps[lane / kWarp];
    block->words[lane] = word;
    warp.arrive_and_wait();
    const uint32_t other = block->words[lane ^ distance];
    warp.arrive_and_wait();
    return other;
  }

  Block* block;
  int lane;
};

TEST(WarpTeam, EveryLaneGetsTheWholeResult) {
  for (const int64_t count : {0, 5, 129, 2500}) {
    Block block(team_size(count));
    std::vector<std::atomic<int>> visits(count);
    std::atomic<int> once = 0;
    std::vector<std::jthread> lanes;
    lanes.reserve(block.lanes);
    for (int lane = 0; lane < block.lanes; ++lane) {
      lanes.emplace_back([&, lane] {
        const WarpTeam team(ThreadLane{&block, lane});
        team.each(count, [&](int64_t i) { ++visits[i]; });
        team.once([&] { ++once; });
        // Two in a row, which share the board.
        const double sum = team_sum(team, count, [](int64_t i) { return 0x1p40 + i; });
        const float max = team_max(team, count, [](int64_t i) { return -std::abs(i - 3.0F); });
        EXPECT_EQ(sum, 0x1p40 * count + 0.5 * count * (count - 1));
        EXPECT_EQ(max, count > 0 ? 0 : -INFINITY);
      });
    }
    lanes.clear();
    EXPECT_EQ(once, 1);
    EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), count);
  }
  EXPECT_EQ(team_size(129), 2 * kWarp);
  EXPECT_EQ(team_size(2500), kLargestTeam);
}

}  // namespace
}  // namespace bevatron::cuda

#include "pipeline/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "models/execution.h"
#include "support/files.h"

namespace bevatron {
namespace {

/// Plays all ranks' schedules against each other, a pass per tick of the clock.
struct Playback {
  Playback(const PipelineShape& shape, bool training) : most_open(shape.ranks) {
    struct Message {
      int microbatch, stage, arrives;
    };
    std::vector<std::deque<Action>> todo;
    std::vector<int> clock(shape.ranks), open(shape.ranks);
    std::vector<std::deque<Message>> activations(shape.ranks), gradients(shape.ranks);
    for (int rank = 0; rank < shape.ranks; ++rank) {
      const auto actions =
          training ? training_schedule(shape, rank) : evaluation_schedule(shape, rank);
      todo.emplace_back(actions.begin(), actions.end());
    }
    const auto perform = [&](int rank, const Action& action) {
      const int stage = action.chunk * shape.ranks + rank;
      const auto receive = [&](std::deque<Message>& inbox) {
        if (inbox.empty()) return false;
        EXPECT_EQ(inbox.front().microbatch, action.microbatch);
        EXPECT_EQ(inbox.front().stage, stage);
        clock[rank] = std::max(clock[rank], inbox.front().arrives);
        inbox.pop_front();
        return true;
      };
      const auto send = [&](std::vector<std::deque<Message>>& inboxes, int to) {
        inboxes[to % shape.ranks].push_back({action.microbatch, to, clock[rank]});
      };
      switch (action.kind) {
        case ActionKind::receive_activations: return receive(activations[rank]);
        case ActionKind::receive_gradients: return receive(gradients[rank]);
        case ActionKind::send_activations: send(activations, stage + 1); return true;
        case ActionKind::send_gradients: send(gradients, stage - 1); return true;
        case ActionKind::forward: most_open[rank] = std::max(most_open[rank], ++open[rank]); break;
        case ActionKind::backward: --open[rank]; break;
        default: return true;
      }
      ++passes;
      ticks = std::max(ticks, ++clock[rank]);
      return true;
    };
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < shape.ranks; ++rank) {
        for (; !todo[rank].empty() && perform(rank, todo[rank].front()); moved = true) {
          todo[rank].pop_front();
        }
      }
    }
  }

  int passes = 0;
  int ticks = 0;
  std::vector<int> most_open;
};

TEST(Schedule, EveryShapeRunsToItsEndWithMessagesInOrder) {
  for (int ranks = 1; ranks <= 6; ++ranks) {
    for (int chunks = 1; chunks <= (ranks > 1 ? 4 : 1); ++chunks) {
      for (int microbatches = 1; microbatches <= 13; ++microbatches) {
        SCOPED_TRACE(::testing::Message() << ranks << " " << chunks << " " << microbatches);
        const PipelineShape shape{ranks, chunks, microbatches};
        EXPECT_EQ(Playback(shape, true).passes, 2 * ranks * chunks * microbatches);
        EXPECT_EQ(Playback(shape, false).passes, ranks * chunks * microbatches);
      }
    }
  }
}

TEST(Schedule, GroupsOfAnySizeRunToTheirEnd) {
  for (int ranks = 2; ranks <= 5; ++ranks) {
    for (int group = ranks; group <= 8; ++group) {
      for (int microbatches = 1; microbatches <= 19; ++microbatches) {
        SCOPED_TRACE(::testing::Message() << ranks << " " << group << " " << microbatches);
        const PipelineShape shape{ranks, 2 + microbatches % 2, microbatches, group};
        EXPECT_EQ(Playback(shape, true).passes, 2 * ranks * shape.chunks * microbatches);
        EXPECT_EQ(Playback(shape, false).passes, ranks * shape.chunks * microbatches);
      }
    }
  }
}

TEST(Schedule, InterleavedPassesComeInMegatronsOrder) {
  const Json known = read_json_file(test::source_path("tests/fixtures/pipelines/megatron.json"));
  for (const Json& theirs : known["schedules"]) {
    const Json& sizes = theirs["shape"];
    const PipelineShape shape{sizes[0], sizes[1], sizes[2], sizes[3]};
    for (int rank = 0; rank < shape.ranks; ++rank) {
      Json forward;
      Json mirrored_backward;
      size_t before_backward = 0;
      for (const auto [kind, microbatch, chunk] : training_schedule(shape, rank)) {
        if (kind == ActionKind::forward) forward.push_back({microbatch, chunk});
        if (kind == ActionKind::backward)
          mirrored_backward.push_back({microbatch, shape.chunks - 1 - chunk});
        if (mirrored_backward.empty()) before_backward = forward.size();
      }
      EXPECT_EQ(forward, theirs["forward"]) << sizes;
      EXPECT_EQ(mirrored_backward, theirs["forward"]) << sizes;
      EXPECT_EQ(before_backward,
                std::min(theirs["warmups"][rank].get<size_t>() + 1, forward.size()));
    }
  }
}

TEST(Schedule, TheBubbleIsOneRoundTripOfAChunkAndMemoryIsBounded) {
  const Playback plain({4, 1, 16}, true);
  EXPECT_EQ(plain.ticks, 2 * (16 + 3));
  EXPECT_EQ(plain.most_open, (std::vector{4, 3, 2, 1}));
  const Playback interleaved({4, 3, 16}, true);
  EXPECT_EQ(interleaved.ticks, 2 * (3 * 16 + 3));
  EXPECT_EQ(interleaved.most_open, (std::vector{15, 13, 11, 9}));
}

TEST(Schedule, LayersAreDealtRoundByRound) {
  const auto firsts = [](int64_t layers, const PipelineSplit& split, int ranks) {
    std::vector<int64_t> bounds{0};
    for (int chunk = 0; chunk < split.chunks_per_rank; ++chunk) {
      for (int rank = 0; rank < ranks; ++rank) {
        const LayerRange range =
            layers_of_stage(layers, split, {rank, ranks, chunk, split.chunks_per_rank});
        EXPECT_EQ(range.first, bounds.back());
        bounds.push_back(range.first + range.count);
      }
    }
    return bounds;
  };
  using Bounds = std::vector<int64_t>;
  EXPECT_EQ(firsts(8, {.chunks_per_rank = 2}, 2), (Bounds{0, 2, 4, 6, 8}));
  EXPECT_EQ(firsts(8, {.first_stage_layers = 6}, 2), (Bounds{0, 6, 8}));
  EXPECT_EQ(firsts(9, {.first_stage_layers = 2, .last_stage_layers = 1}, 4),
            (Bounds{0, 2, 5, 8, 9}));
}

}  // namespace
}  // namespace bevatron

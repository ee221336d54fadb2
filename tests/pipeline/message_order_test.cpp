#include "pipeline/message_order.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

namespace bevatron {
namespace {

using Schedules = std::vector<std::vector<Action>>;
using enum ActionKind;

Schedules plain(const PipelineShape& shape, bool training) {
  Schedules schedules(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank) {
    schedules[rank] = training ? training_schedule(shape, rank) : evaluation_schedule(shape, rank);
  }
  return schedules;
}

Schedules ordered(const Schedules& schedules) {
  Schedules result(schedules.size());
  for (int rank = 0; rank < std::ssize(result); ++rank) {
    result[rank] = with_ordered_messages(schedules, rank);
  }
  return result;
}

/// Plays schedules in which a send and its receive both block until they meet. Returns the time
/// at which the last rank ends, with a backward pass twice as long as a forward one; -1 if never.
int blocking_time(const Schedules& schedules) {
  struct Rank {
    std::deque<Action> todo;
    int clock = 0;
    int expected[2] = {};
  };
  const int count = static_cast<int>(schedules.size());
  std::vector<Rank> ranks;
  for (const auto& actions : schedules) ranks.push_back({{actions.begin(), actions.end()}});
  const auto perform = [&](int index) {
    Rank& rank = ranks[index];
    const ActionKind kind = rank.todo.front().kind;
    const bool back = kind == send_gradients || kind == receive_gradients;
    if (kind == forward || kind == backward) return rank.clock += kind == forward ? 1 : 2, true;
    if (kind == receive_activations || kind == receive_gradients) {
      if (rank.expected[back] <= 0) return false;
      --rank.expected[back];
      return true;
    }
    if (kind != send_activations && kind != send_gradients) return false;
    Rank& peer = ranks[(index + (back ? count - 1 : 1)) % count];
    const ActionKind theirs = peer.todo.empty() ? forward : peer.todo.front().kind;
    if (theirs == (back ? expect_gradients : expect_activations)) {
      peer.todo.pop_front();
    } else if (theirs != (back ? receive_gradients : receive_activations) ||
               peer.expected[back] > 0) {
      return false;
    }
    ++peer.expected[back];
    rank.clock = peer.clock = std::max(rank.clock, peer.clock);
    return true;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < count; ++rank) {
      for (; !ranks[rank].todo.empty() && perform(rank); moved = true) ranks[rank].todo.pop_front();
    }
  }
  if (!std::ranges::all_of(ranks, [](const Rank& rank) { return rank.todo.empty(); })) return -1;
  return std::ranges::max(ranks, {}, &Rank::clock).clock;
}

TEST(MessageOrder, ThePlainScheduleDeadlocksWhereMessagesBlock) {
  EXPECT_EQ(blocking_time(plain({2, 1, 4}, true)), -1);
}

TEST(MessageOrder, EveryShapeEndsWhereMessagesBlockAndKeepsItsPasses) {
  for (int ranks = 2; ranks <= 5; ++ranks) {
    for (int chunks = 1; chunks <= 3; ++chunks) {
      for (int microbatches = 1; microbatches <= 11; ++microbatches) {
        for (const bool training : {false, true}) {
          SCOPED_TRACE(::testing::Message() << ranks << " " << chunks << " " << microbatches);
          const Schedules before = plain({ranks, chunks, microbatches}, training);
          Schedules after = ordered(before);
          EXPECT_GT(blocking_time(after), 0);
          for (auto& actions : after) {
            std::erase_if(actions, [](const Action& action) {
              return action.kind == expect_activations || action.kind == expect_gradients;
            });
          }
          EXPECT_EQ(after, before);
        }
      }
    }
  }
}

TEST(MessageOrder, BlockingMessagesAddAtMostOneForwardPassToTheBubble) {
  EXPECT_EQ(blocking_time(ordered(plain({4, 1, 16}, true))), 3 * (16 + 3));
  EXPECT_LE(blocking_time(ordered(plain({4, 3, 16}, true))), 3 * (3 * 16 + 3) + 1);
}

}  // namespace
}  // namespace bevatron

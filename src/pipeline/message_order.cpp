#include "pipeline/message_order.h"

#include <algorithm>
#include <array>
#include <deque>
#include <tuple>

#include "base/error.h"

namespace bevatron {
namespace {

// Any positive times are safe; these keep the ranks from waiting for each other.
constexpr int kForwardTime = 1;
constexpr int kBackwardTime = 2;

struct Message {
  int time;
  int sender;
  Action expect;

  /// Of the ranks that send at once, the even ones go first, and not each after its neighbour.
  auto place() const { return std::tuple(time, sender % 2, sender); }
};

/// One rank's part in the playback.
struct Timeline {
  std::vector<int> starts;  ///< Of the actions performed so far.
  int clock = 0;
  std::array<std::deque<int>, 2> arrivals;  ///< Of the activations and gradients not yet received.
  std::vector<Message> incoming;
};

bool is_send(ActionKind kind) {
  return kind == ActionKind::send_activations || kind == ActionKind::send_gradients;
}

/// False if the action needs a message that has not been sent.
bool perform(std::vector<Timeline>& timelines, int rank, const Action& action) {
  Timeline& own = timelines[rank];
  const bool backward =
      action.kind == ActionKind::receive_gradients || action.kind == ActionKind::send_gradients;
  if (action.kind == ActionKind::forward || action.kind == ActionKind::backward) {
    own.starts.push_back(own.clock);
    own.clock += action.kind == ActionKind::forward ? kForwardTime : kBackwardTime;
    return true;
  }
  if (is_send(action.kind)) {
    const int ranks = static_cast<int>(timelines.size());
    Timeline& peer = timelines[(rank + (backward ? ranks - 1 : 1)) % ranks];
    peer.arrivals[backward].push_back(own.clock);
    const ActionKind kind =
        backward ? ActionKind::expect_gradients : ActionKind::expect_activations;
    peer.incoming.push_back({own.clock, rank, {kind, action.microbatch, 0}});
  } else {
    if (own.arrivals[backward].empty()) return false;
    own.clock = std::max(own.clock, own.arrivals[backward].front());
    own.arrivals[backward].pop_front();
  }
  own.starts.push_back(own.clock);
  return true;
}

std::vector<Timeline> play(const std::vector<std::vector<Action>>& schedules) {
  std::vector<Timeline> timelines(schedules.size());
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < std::ssize(schedules); ++rank) {
      const std::vector<int>& starts = timelines[rank].starts;
      while (starts.size() < schedules[rank].size() &&
             perform(timelines, rank, schedules[rank][starts.size()])) {
        moved = true;
      }
    }
  }
  return timelines;
}

}  // namespace

std::vector<Action> with_ordered_messages(const std::vector<std::vector<Action>>& schedules,
                                          int rank) {
  Timeline own = std::move(play(schedules)[rank]);
  require(own.starts.size() == schedules[rank].size(), "the schedules deadlock");
  std::ranges::sort(own.incoming, {}, &Message::place);

  std::vector<Action> actions;
  auto next = own.incoming.begin();
  for (size_t index = 0; index < own.starts.size(); ++index) {
    const Action& action = schedules[rank][index];
    const Message now{own.starts[index], rank, {}};
    for (; next != own.incoming.end(); ++next) {
      if (is_send(action.kind) ? next->place() > now.place() : next->time > now.time) break;
      actions.push_back(next->expect);
    }
    actions.push_back(action);
  }
  return actions;
}

}  // namespace bevatron

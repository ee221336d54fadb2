#include "comm/control/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

namespace bevatron {
namespace {

bool is_waiting(const RankState& rank) { return rank.activity.awaited != kNoRank; }

std::string describe_deadlock(std::span<const RankState> ranks, int start) {
  constexpr int kMostNamed = 8;
  std::string text = "the ranks are deadlocked";
  int rank = start;
  for (int named = 0; named == 0 || (rank != start && named < kMostNamed); ++named) {
    const Activity& activity = ranks[rank].activity;
    text += fmt::format("{} rank {} waits for rank {} in {}", named == 0 ? ':' : ';', rank,
                        activity.awaited, activity.operation);
    rank = activity.awaited;
  }
  return text;
}

/// Follows who waits for whom, from a rank that has waited too long to the one that holds it up.
std::string blame(std::span<const RankState> ranks, int waiter, double timeout_seconds) {
  std::vector<bool> visited(ranks.size());
  while (!visited[waiter]) {
    visited[waiter] = true;
    const Activity& wait = ranks[waiter].activity;
    const RankState& awaited = ranks[wait.awaited];
    const std::string victim = fmt::format("rank {} waits for it in {}", waiter, wait.operation);
    // What a frozen rank last said of itself is out of date.
    if (awaited.silent_seconds > timeout_seconds / 2) {
      return fmt::format("{}; {}", describe_silence(wait.awaited, awaited.silent_seconds), victim);
    }
    if (awaited.finished) return fmt::format("rank {} has finished, but {}", wait.awaited, victim);
    if (!is_waiting(awaited)) {
      return fmt::format(
          "rank {} is stalled: it is alive, but {}. If it only needs more than {:g} s, raise "
          "--distributed-timeout-minutes",
          wait.awaited, victim, timeout_seconds);
    }
    waiter = wait.awaited;
  }
  return describe_deadlock(ranks, waiter);
}

}  // namespace

void RankState::hear(Activity latest) {
  silent_seconds = 0;
  if (latest != activity) unchanged_seconds = 0;
  activity = std::move(latest);
}

void RankState::age(double seconds) {
  silent_seconds += seconds;
  unchanged_seconds += seconds;
}

std::string describe_silence(int rank, double seconds) {
  return fmt::format(
      "rank {} is stalled: it has not responded for {:.1f} s, so it is stopped or cut off (see "
      "--distributed-timeout-minutes)",
      rank, seconds);
}

std::optional<std::string> diagnose_stall(std::span<const RankState> ranks,
                                          double timeout_seconds) {
  const int count = static_cast<int>(ranks.size());
  const auto overdue = [&](const RankState& rank) {
    return rank.unchanged_seconds > timeout_seconds;
  };
  for (int rank = 0; rank < count; ++rank) {
    if (ranks[rank].silent_seconds > timeout_seconds) {
      return describe_silence(rank, ranks[rank].silent_seconds);
    }
  }
  for (int rank = 0; rank < count; ++rank) {
    if (is_waiting(ranks[rank]) && overdue(ranks[rank])) return blame(ranks, rank, timeout_seconds);
  }
  if (std::ranges::any_of(ranks,
                          [&](const auto& rank) { return rank.finished && overdue(rank); })) {
    for (int rank = 0; rank < count; ++rank) {
      if (ranks[rank].finished || !overdue(ranks[rank])) continue;
      return fmt::format(
          "rank {} is stalled: others have finished, and it has been busy since {}. If it only "
          "needs more than {:g} s, raise --distributed-timeout-minutes",
          rank, ranks[rank].activity.operation, timeout_seconds);
    }
  }
  return std::nullopt;
}

}  // namespace bevatron

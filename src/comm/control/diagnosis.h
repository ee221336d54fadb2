#pragma once

#include <optional>
#include <span>
#include <string>

#include "comm/activity.h"

namespace bevatron {

/// What is known of a rank, and since when.
struct RankState {
  Activity activity;
  bool finished = false;
  double silent_seconds = 0;     ///< Since it was last heard from.
  double unchanged_seconds = 0;  ///< Since it last made progress, or finished.

  void hear(Activity latest);
  void age(double seconds);
};

/// If the job has been stuck for `timeout_seconds`, says which rank is at fault and in which
/// operation. A rank that waits for another is never at fault, unless they wait in a circle.
std::optional<std::string> diagnose_stall(std::span<const RankState> ranks, double timeout_seconds);

/// "rank 0 has not responded for ..."
std::string describe_silence(int rank, double seconds);

}  // namespace bevatron

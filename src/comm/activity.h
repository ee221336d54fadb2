#pragma once

#include <cstdint>
#include <string>

namespace bevatron {

inline constexpr int kNoRank = -1;

/// What a rank's communication is doing, which is all it takes to find the cause of a stall.
struct Activity {
  std::string operation;  ///< The one that the rank is blocked in, or else its latest.
  int awaited = kNoRank;  ///< The rank that it is blocked on.
  uint64_t progress = 0;  ///< Changes whenever anything moves.

  bool operator==(const Activity&) const = default;
};

}  // namespace bevatron

#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "data/order/index_cache.h"
#include "data/order/largest_lag.h"

namespace bevatron {

/// Whose turn each slot of a blend is: that of the source that lags most behind its weight, rounded
/// and with ties broken as in Megatron. Turns are found as far as they are asked for.
/// Thread-safe.
class BlendTurns {
 public:
  struct Turn {
    int64_t source = 0;
    int64_t row = 0;  ///< How many turns the source has had before.
  };

  struct Setup {
    std::vector<double> weights;  ///< They sum to 1.
    /// Whether slots are asked for in no order. Each then keeps its source, in two bytes.
    bool shuffled = false;
    /// Keeps the counts every `milestone_slots`, so that a later run need not play from the start.
    IndexCache cache{{}, {}};
    int64_t milestone_slots = int64_t{1} << 23;
  };

  explicit BlendTurns(Setup setup);

  Turn at(int64_t slot) const;
  /// How many of the slots before `end` each source has.
  std::vector<int64_t> counts_before(int64_t end) const;

 private:
  /// Makes `turns_` those of `block`.
  void load(int64_t block) const;
  void pass_milestone(int64_t block) const;
  void play(int64_t block) const;

  std::vector<double> weights_;
  LargestLag rule_;
  bool keeps_sources_;
  int64_t block_slots_;
  int64_t milestone_blocks_;
  mutable std::mutex mutex_;
  mutable IndexCache cache_;
  mutable std::set<int64_t> milestones_{0};
  /// Each source's turns before each block that has been reached, so that it can be played again.
  mutable std::map<int64_t, std::vector<int64_t>> counts_;
  mutable std::map<int64_t, std::vector<uint16_t>> sources_;  ///< Of each block's slots.
  mutable int64_t loaded_ = -1;
  mutable std::vector<Turn> turns_;
};

}  // namespace bevatron

#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "base/random.h"

namespace bevatron {

/// One record of one of several sources.
struct BlendPick {
  size_t source = 0;
  int64_t record = 0;

  auto operator<=>(const BlendPick&) const = default;
};

/// Where a source's records begin: which of its shuffles it has, and how many turns it has had.
struct SourceStart {
  uint64_t shuffle = 0;
  int64_t turns = 0;
};

/// An endless order in which each place draws its source by weight, and each source goes through
/// all of its records, shuffled anew for each pass. It depends on nothing but the arguments.
/// Thread-safe.
class BlendOrder {
 public:
  /// Without `starts`, source k has shuffle k and has had no turn.
  BlendOrder(const std::vector<double>& weights, std::vector<int64_t> sizes, RandomKey key,
             std::vector<SourceStart> starts = {});

  BlendPick at(int64_t place) const;
  /// A draw by weight that takes no record's turn, to stand in for the one at `place`.
  BlendPick substitute(int64_t place, int64_t attempt) const;
  /// How many places before `place` drew from `source`.
  int64_t earlier_draws(size_t source, int64_t place) const;

 private:
  size_t source_for(RandomKey draw) const;

  std::vector<double> bounds_;  ///< Running sums of the weights.
  std::vector<int64_t> sizes_;
  std::vector<SourceStart> starts_;
  RandomKey key_;
  RandomKey source_key_;
  mutable std::mutex mutex_;
  /// [block, source]: the draws before each block of places, as far as anyone has asked.
  mutable std::vector<int64_t> draws_before_;
};

/// Where a shuffle of `count` things, chosen by `key`, puts `index`. It needs no table.
int64_t shuffled_index(int64_t index, int64_t count, RandomKey key);

}  // namespace bevatron

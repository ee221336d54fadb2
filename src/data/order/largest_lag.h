#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bevatron {

/// The rule of a blend: a slot goes to the source with the largest weight * max(slot, 1) - count,
/// and of several such to the first. The time per slot grows with the root of the number of
/// sources.
class LargestLag {
 public:
  explicit LargestLag(const std::vector<double>& weights);

  /// Fills in the sources of the slots from `first` on, before which they have had `counts` turns.
  void play(const std::vector<int64_t>& counts, int64_t first, std::span<uint32_t> sources) const;

  /// Sources of one weight take turns in their order, so they compete as one.
  struct Team {
    double weight = 0;
    std::vector<uint32_t> members;
  };

 private:
  std::vector<Team> teams_;
};

}  // namespace bevatron

#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

namespace bevatron {

/// Whose turn each slot of a blend is: that of the source that lags most behind its weight, rounded
/// and with ties broken as in Megatron. Turns are found as far as they are asked for, at a cost per
/// slot that is logarithmic in the number of sources. Thread-safe.
class BlendTurns {
 public:
  struct Turn {
    int64_t source = 0;
    int64_t row = 0;  ///< How many turns the source has had before.
  };

  /// The weights sum to 1.
  explicit BlendTurns(std::vector<double> weights);

  Turn at(int64_t slot) const;
  /// How many of the slots before `end` each source has.
  std::vector<int64_t> counts_before(int64_t end) const;

 private:
  /// Makes `turns_` those of `block`.
  void load(int64_t block) const;

  std::vector<double> weights_;
  std::vector<int64_t> by_weight_;
  mutable std::mutex mutex_;
  /// Each source's turns before each block that has been reached, so that it can be played again.
  mutable std::vector<std::vector<int64_t>> counts_;
  mutable int64_t loaded_ = -1;
  mutable std::vector<Turn> turns_;
};

}  // namespace bevatron

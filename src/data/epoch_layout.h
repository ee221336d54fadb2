#pragma once

#include <cstdint>
#include <optional>

#include "base/numbers.h"

namespace bevatron {

/// With the seed and the LoaderOrder, this decides which records each step of a run takes.
struct EpochLayout {
  int64_t records = 0;
  uint64_t digest = 0;  ///< Of their tokens and masks.
  int64_t global_batch = 1;
  bool keep_last = false;  ///< Whether an epoch ends with a short batch, or leaves those out.
  std::optional<int64_t> first_iteration;  ///< The steps before these records came, if others were.

  /// Steps per epoch. The records are first filled up to the same number for each rank.
  constexpr int64_t iterations(int dp_size) const {
    const int64_t drawn = round_up(records, dp_size);
    return keep_last ? ceil_div(drawn, global_batch) : drawn / global_batch;
  }

  bool operator==(const EpochLayout&) const = default;
};

}  // namespace bevatron

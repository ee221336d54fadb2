#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/numbers.h"

// The parts of a run's data, and what decides the order in which they are read.

namespace bevatron {

enum class Part { train, valid, test };

/// One value for each Part, in that order.
template <class T>
using PerPart = std::array<T, 3>;

inline constexpr PerPart<Part> kParts{Part::train, Part::valid, Part::test};

constexpr std::string_view part_name(Part part) {
  constexpr PerPart<std::string_view> kNames{"train", "valid", "test"};
  return kNames[static_cast<size_t>(part)];
}

/// `value` for that part, and zero for the others.
template <class T>
constexpr PerPart<T> only_for(Part part, T value) {
  PerPart<T> values{};
  values[static_cast<size_t>(part)] = value;
  return values;
}

/// The order in which a part's samples are read.
struct LoaderOrder {
  bool cyclic = false;
  bool sharded = true;
  /// The cyclic order depends on these two, so a run keeps the values that it began with.
  int64_t micro_batch = 1;
  int dp_size = 1;
};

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

#pragma once

#include <cstdint>
#include <vector>

#include "models/vision/config.h"
#include "nn/context.h"

namespace bevatron {

/// Row r of the result is row ids[r] of `table`, or zeros where that is kNoRow.
Tensor look_up_rows(Backend& backend, const Tensor& table, const Tensor& ids);

/// A rearrangement of rows that uses none twice, so that its gradient is a rearrangement too.
struct RowMap {
  static constexpr int32_t kNoRow = -1;

  std::vector<int32_t> sources;  ///< For each row of the result.
  int64_t source_rows = 0;

  RowMap inverse() const;
  Tensor apply(Backend& backend, const Tensor& x) const {
    return look_up_rows(backend, x, upload(backend, sources));
  }
};

/// From the tower's tokens of `tiles` tiles to those that the projector reads. Under pixel shuffle,
/// each four rows in turn are the 2 x 2 patches of one feature.
RowMap feature_rows(const VisionConfig& config, int64_t tiles);

}  // namespace bevatron

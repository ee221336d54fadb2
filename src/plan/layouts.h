#pragma once

#include <span>
#include <string>
#include <vector>

#include "config/flags/flags.h"
#include "plan/forecast.h"

namespace bevatron {

/// One way to lay a run out over its ranks.
struct Layout {
  MeshShape mesh;
  std::string flags;  ///< They take the place of the run's own on layout and recomputation.
  Forecast forecast;
};

/// At most `wanted` layouts of the same model, batch and rank count that fit `hardware`, fastest
/// first.
std::vector<Layout> rank_layouts(const Flags& flags, const TrainConfig& config,
                                 std::span<const Sample> samples, const Hardware& hardware,
                                 int64_t wanted);

}  // namespace bevatron

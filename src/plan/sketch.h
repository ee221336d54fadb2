#pragma once

#include <optional>
#include <span>

#include "plan/hardware.h"

namespace bevatron {

/// A guess at a layout's forecast, for a small part of the work: models of one and two layers are
/// rehearsed on one stage's ranks, and the stages are added up from their difference.
struct Sketch {
  double seconds = 0;      ///< Of a step.
  double state_bytes = 0;  ///< Of the fullest rank, as is the peak.
  double peak_bytes = 0;
};

/// Nothing for a model with neighbours or images, whose layers are too unlike each other.
std::optional<Sketch> sketch_run(const TrainConfig& config, std::span<const Sample> samples,
                                 const Hardware& hardware);

}  // namespace bevatron

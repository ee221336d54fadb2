#pragma once

#include "models/gpt/model.h"
#include "train/train_config.h"

namespace bevatron {

/// Refuses, before anything is allocated, a run that cannot fit this rank's share of the device:
/// one of `sharing_ranks` equal ones. Activations are estimated from below, so no run that fits is
/// refused.
void check_training_memory(const TrainConfig& config, GptModel& model, const Backend& backend,
                           const Mesh& mesh, int sharing_ranks);

/// The same for a model that is only run.
void check_inference_memory(GptModel& model, const Backend& backend, int sharing_ranks);

}  // namespace bevatron

#pragma once

#include "checkpoint/checkpoint.h"
#include "train/learner.h"

namespace bevatron {

/// Gives the learner its starting state, fresh or from a checkpoint as `config.load` says, and
/// returns where the run stands. The result has an order, and no optimizer. Collective.
TrainingState start_or_resume(const TrainConfig& config, Learner& learner, Backend& backend,
                              Mesh& mesh, const Log& log);

/// This rank's part of a checkpoint, in host memory.
std::vector<TensorPiece> pieces_to_save(Learner& learner, bool with_optimizer, Backend& backend,
                                        const Mesh& mesh);

}  // namespace bevatron

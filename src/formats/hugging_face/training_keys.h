#pragma once

#include "checkpoint/heritage.h"

namespace bevatron::hugging_face {

/// What a model's config.json has transformers do in training, and no run here does in the same
/// way. 0 is none.
struct UnmatchedTraining {
  double pooled_loss = 0;  ///< The coefficient of one balancing loss over all layers' tokens.
  double jitter = 0;       ///< Noise on the input of the router and also of the experts.
};

UnmatchedTraining unmatched_training(const Heritage& heritage);

}  // namespace bevatron::hugging_face

#pragma once

#include "config/model_changes.h"

namespace bevatron {

/// Whether the model has latent attention, or will have once its flags are read.
bool wants_latent_attention(const ModelChanges& changes);
/// After the biases, and before the rotary settings and the options of the layers.
void read_latent_attention(ModelChanges& changes);
/// After all other flags, since it may add tensors to a checkpoint's, or take some away.
void read_look_ahead(ModelChanges& changes);

}  // namespace bevatron

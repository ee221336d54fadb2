#pragma once

#include "comm/mesh.h"
#include "config/model_changes.h"

namespace bevatron {

/// After the model's sizes, biases and activation. The width of fresh experts may stay 0, which
/// stands for that of the MLP.
void read_experts(ModelChanges& changes);

/// For a command that reads no model: whether a run with these flags would have experts.
bool wants_experts(const Flags& flags, const CheckpointInfo* saved);

/// Nothing for a model without experts. `mesh` has the other axes.
std::optional<ExpertGrid> read_expert_grid(const Flags& flags, const ModelSpec& model,
                                           const MeshShape& mesh, Findings& findings);

}  // namespace bevatron

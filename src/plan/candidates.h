#pragma once

#include <string>
#include <vector>

#include "train/train_config.h"

namespace bevatron {

/// The ways to divide the run's ranks into tensor, pipeline and data that suit its batch sizes. A
/// layer's shards stay on one host.
std::vector<MeshShape> candidate_meshes(const TrainConfig& config, int ranks_per_host);

/// `mesh` with each grid that can hold the model's experts, by rising tensor size and then expert
/// size; or as it is, for a dense model.
std::vector<MeshShape> with_expert_grids(MeshShape mesh, const ModelSpec& model,
                                         int ranks_per_host);

/// The flags that give `mesh` and deal `layers` out to its stages.
std::string mesh_flags(const MeshShape& mesh, int64_t layers);

}  // namespace bevatron

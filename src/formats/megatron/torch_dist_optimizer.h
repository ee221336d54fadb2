#pragma once

#include <vector>

#include "formats/megatron/optimizer_reader.h"
#include "formats/torch/distributed_reader.h"

// The optimizer of a torch_dist folder. Its state is either under the parameters' names, or in the
// flat buffers of each tensor- and pipeline-parallel rank.

namespace bevatron::megatron {

bool is_optimizer_key(std::string_view key);

/// The state of a parameter, or of one rank's part of it.
struct ParameterState {
  ForeignTensor tensor;
  AdamMatrices matrices;
};

struct SavedOptimizer {
  OptimizerProgress progress;
  std::vector<ParameterState> states;
};

/// The model as the folder's weights have it.
struct SavedModel {
  ModelSpec config;                    ///< Its vocabulary counts the padding rows.
  std::vector<ForeignTensor> tensors;  ///< Whole ones.
  FoundTensors weights;
};

/// `root` is the dict in `common` that holds `args`. An Error says why the state cannot be read.
SavedOptimizer read_saved_optimizer(DistributedCheckpoint& stored, const TorchFile& common,
                                    const PickleFields& root, const SavedModel& model);

}  // namespace bevatron::megatron

#pragma once

#include <optional>
#include <span>

#include "checkpoint/training_state.h"
#include "formats/megatron/tensors.h"
#include "formats/torch/torch_writer.h"

namespace bevatron::megatron {

struct PickledAdamTensors {
  bool vector = false;
  Pickled mean;
  Pickled variance;
  std::optional<Pickled> master;
};

/// The checkpoint's entries for the optimizer and its schedule. `progress` must have `adam`.
Pickled::Entries optimizer_entries(const OptimizerProgress& progress,
                                   std::span<const PickledAdamTensors> parameters,
                                   LayerKind layer_kind, TorchWriter& writer);
/// The `args` that go with them.
Pickled::Entries optimizer_arguments(const OptimizerProgress& progress);

}  // namespace bevatron::megatron

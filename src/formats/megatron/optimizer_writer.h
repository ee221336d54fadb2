#pragma once

#include <optional>
#include <span>

#include "checkpoint/training_state.h"
#include "formats/megatron/arguments_writer.h"
#include "formats/torch/torch_writer.h"

namespace bevatron::megatron {

struct PickledAdamTensors {
  bool vector = false;
  bool of_experts = false;
  Pickled mean;
  Pickled variance;
  std::optional<Pickled> master;
};

/// The checkpoint's entries for the optimizer and its schedule. `progress` must have `adam`.
Pickled::Entries optimizer_entries(const OptimizerProgress& progress,
                                   std::span<const PickledAdamTensors> parameters,
                                   const ExportLayout& layout, bool experts_have_biases,
                                   TorchWriter& writer);
/// The `args` that go with them.
Pickled::Entries optimizer_arguments(const OptimizerProgress& progress);

}  // namespace bevatron::megatron

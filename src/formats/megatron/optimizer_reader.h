#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "formats/foreign/importer.h"
#include "formats/torch/torch_reader.h"

// Megatron's Adam, in fp32 or mixed precision. State that cannot be matched to the parameters for
// certain is an Error here, whose text says why.

namespace bevatron::megatron {

struct AdamMatrices {
  TiledMatrix mean;
  TiledMatrix variance;
  std::optional<TiledMatrix> master;  ///< The fp32 weights, where they are kept apart.
};

/// A value in a file's pickle.
struct SavedValue {
  const TorchFile* file = nullptr;
  const PickleValue* value = nullptr;
};

/// The parameters that an optimizer of a chain has.
enum class Holding { all, dense, experts };

bool holds(Holding holding, std::string_view name);

/// Refuses other optimizers than ours, and forms of Adam that have no place here.
void expect_plain_adam(const PickleFields& args);

/// Refuses runs whose flat buffers part a rank's parameters by their type.
void expect_one_buffer_each(const PickleFields& args);

/// Whether the run trained the tensor, which has its core_name(). Only those have state.
bool was_trained(std::string_view name, const PickleFields& args);

/// The optimizers of a chain, which is a list or a dict by number; or the only one.
std::vector<const PickleValue*> chain_links(const PickleValue& optimizer);

/// The state of each of `parameters`, which are one rank's in model order. The plain optimizer
/// `link` numbers them within two groups, the matrices (which decay) and the vectors.
std::vector<AdamMatrices> read_numbered_state(const TorchFile& file, const PickleValue& link,
                                              std::span<const TorchTensor> parameters);

/// PyTorch's state dict and the loss scale, within what Megatron's optimizers wrap around them.
struct OptimizerParts {
  SavedValue adam;
  SavedValue scaler;  ///< Its value is null unless there is one.
};

OptimizerParts find_optimizer_parts(const TorchFile& file, const PickleFields& root);
/// `root` is the dict that holds `args` and the schedule.
OptimizerProgress read_optimizer_progress(const PickleFields& root, const OptimizerParts& parts);

/// Gives a run's `info` the result of `read`, or else the reason why that fails.
void add_optimizer(CheckpointInfo& info, const std::function<OptimizerProgress()>& read);

/// Places a parameter's weights and its state, which is null for one that has none.
void place_parameter(Importer& importer, const ForeignTensor& tensor, const TiledMatrix& weights,
                     const AdamMatrices* state);

}  // namespace bevatron::megatron

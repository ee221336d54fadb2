#include <algorithm>

#include "formats/megatron/arguments_reader.h"
#include "formats/megatron/reader.h"
#include "formats/megatron/tensors.h"
#include "formats/megatron/torch_dist_optimizer.h"
#include "formats/megatron/torch_dist_tensors.h"
#include "formats/megatron/vision.h"

namespace bevatron::megatron {
namespace {

SavedModel saved_model(ModelSpec config, const FoundTensors& weights) {
  config.vocab_size = weights.at(kEmbeddingName).shape().rows;
  const ModelSlice whole{.layers = config.layers, .padded_vocab = config.vocab_size};
  std::vector<Parameter> parameters = found_parameters(config, whole);
  add_found_vision(parameters, config, whole, weights);
  SavedModel model{config, {}, weights};
  FoundTensors left = weights;
  for (Parameter& parameter : parameters) {
    left.take(parameter.tensor);
    model.tensors.push_back(std::move(parameter.tensor));
  }
  left.expect_none_left();
  return model;
}

/// Cuts the vocabulary's segments down to `rows`.
ForeignTensor within_rows(ForeignTensor tensor, int64_t rows) {
  for (auto& [name, area] : tensor.segments) {
    if (!has_vocabulary_rows(name)) continue;
    area.shape.rows = std::clamp<int64_t>(rows - area.row, 0, area.shape.rows);
  }
  return tensor;
}

}  // namespace

std::unique_ptr<Checkpoint> open_distributed(const Path& folder, const Log& log) {
  DistributedCheckpoint stored(folder);
  FoundTensors found{folder.string()};
  for (const std::string& name : stored.tensor_names()) {
    if (!is_optimizer_key(name) && !is_dispensable(name))
      add_array(found, name, stored.tensor(name));
  }

  // What is not sharded lies in common.pt or, in newer versions, in a list among the chunks.
  std::optional<TorchFile> common = stored.object("common_state/shard_0_1");
  if (!common) common = TorchFile::open(folder / "common.pt");
  const PickleValue& top = common->root().value();
  const PickleFields root(top.items.empty() ? top : *top.items.front(), common->root().origin());

  CheckpointInfo info = read_info(root, {.runs = {&found}}, folder, log);
  const SavedModel model = saved_model(info.model, found);
  std::vector<ParameterState> states;
  if (stored.has_prefix("optimizer.") || stored.has_prefix("chained_")) {
    add_optimizer(info, [&] {
      SavedOptimizer optimizer = read_saved_optimizer(stored, *common, root, model);
      states = std::move(optimizer.states);
      return optimizer.progress;
    });
  }

  Importer importer(info);
  const auto place = [&](const ForeignTensor& tensor, const AdamMatrices* state) {
    const bool has_master = state != nullptr && state->master;
    place_parameter(importer, within_rows(tensor, info.model.vocab_size),
                    has_master ? *state->master : found.at(tensor.name), state);
  };
  for (const auto& [tensor, matrices] : states) place(tensor, &matrices);
  for (const ForeignTensor& tensor : model.tensors) {
    if (states.empty() || !was_trained(tensor.name, root["args"])) place(tensor, nullptr);
  }
  return std::move(importer).finish(stored.records());
}

}  // namespace bevatron::megatron

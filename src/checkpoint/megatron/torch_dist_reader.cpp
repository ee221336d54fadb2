#include "checkpoint/megatron/arguments_reader.h"
#include "checkpoint/megatron/reader.h"
#include "checkpoint/megatron/tensors.h"
#include "checkpoint/megatron/vision.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch/distributed_reader.h"

namespace bevatron::megatron {
namespace {

constexpr int64_t kMaxStackedLayers = 1 << 12;

void place_chunk(TiledMatrix& matrix, std::span<const int64_t> origin, const TorchTensor& values,
                 std::string_view name) {
  matrix.place(origin.empty() ? 0 : origin[0], origin.size() < 2 ? 0 : origin[1],
               TiledMatrix(values.matrix(name)));
}

void add_tensor(FoundTensors& found, const std::string& name,
                const DistributedCheckpoint::Array& array) {
  const size_t layers_at = name.find(kLayerPrefix);  // An image model has two stacks.
  if (layers_at == name.npos || split_layer_name(name.substr(layers_at), kLayerPrefix)) {
    TiledMatrix matrix(weight_shape(array.dims).value_or(matrix_shape(array.dims)));
    for (const auto& [origin, values] : array.chunks) place_chunk(matrix, origin, values, name);
    return found.add(core_name(name), matrix);
  }
  // Layers of one kind are stacked along a first axis, and their names have no number.
  if (array.dims.empty() || array.dims[0] > kMaxStackedLayers) {
    fail("{}: {} is not a stack of layers", found.origin, name);
  }
  std::vector layers(array.dims[0], TiledMatrix(matrix_shape(std::span(array.dims).subspan(1))));
  for (const auto& [origin, values] : array.chunks) {
    for (int64_t i = 0; i < values.dims[0]; ++i) {
      place_chunk(layers[origin[0] + i], std::span(origin).subspan(1), values.at(i), name);
    }
  }
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    std::string numbered = name;
    numbered.insert(layers_at + kLayerPrefix.size(), fmt::format("{}.", layer));
    found.add(core_name(numbered), layers[layer]);
  }
}

}  // namespace

std::unique_ptr<Checkpoint> open_distributed(const Path& folder, const Log& log) {
  DistributedCheckpoint stored(folder);
  FoundTensors found{folder.string()};
  bool has_optimizer = false;
  for (const std::string& name : stored.tensor_names()) {
    if (name.starts_with("optimizer.") || name.starts_with("chained_")) {
      has_optimizer = true;
    } else if (!is_buffer(name)) {
      add_tensor(found, name, stored.tensor(name));
    }
  }

  // What is not sharded lies in common.pt or, in newer versions, in a list among the chunks.
  std::optional<TorchFile> common = stored.object("common_state/shard_0_1");
  if (!common) common = TorchFile::open(folder / "common.pt");
  const PickleValue& top = common->root().value();
  const PickleFields root(top.items.empty() ? top : *top.items.front(), common->root().origin());

  const CheckpointInfo info = read_info(root, {found, found}, folder, log);
  if (has_optimizer && info.training) {
    log.warn("the optimizer state in {} is left out: only weights are read from torch_dist folders",
             folder.string());
  }
  const ModelSlice whole{.layers = info.model.layers,
                         .padded_vocab = found.at(kEmbeddingName).shape().rows};
  Importer importer(info);
  std::vector<Parameter> parameters = slice_parameters(info.model, whole);
  add_found_vision(parameters, info.model, whole, found);
  for (const Parameter& parameter : parameters) {
    importer.place(parameter.tensor, found.take(parameter.tensor));
  }
  found.expect_none_left();
  return std::move(importer).finish(stored.records());
}

}  // namespace bevatron::megatron

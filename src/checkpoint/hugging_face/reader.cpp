#include "checkpoint/hugging_face/reader.h"

#include <set>

#include "checkpoint/folders.h"
#include "checkpoint/foreign/importer.h"
#include "checkpoint/hugging_face/tensors.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/template_copy.h"
#include "checkpoint/tokenizer_copy.h"
#include "checkpoint/torch/torch_reader.h"

namespace bevatron::hugging_face {
namespace {

/// In the order in which transformers prefers them.
std::set<Path> weight_files(const Path& folder) {
  for (const std::string name : {"model.safetensors", "pytorch_model.bin"}) {
    if (is_present(folder / name)) return {folder / name};
    const Path index = folder / (name + ".index.json");
    if (!is_present(index)) continue;
    std::set<Path> files;
    for (const auto& [tensor, file] : JsonField::read(index)["weight_map"].members()) {
      const auto shard = file.as<std::string>();
      if (shard.find('/') != shard.npos) file.refuse("it must be a plain file name");
      files.insert(folder / shard);
    }
    return files;
  }
  fail(
      "{} has no model.safetensors or pytorch_model.bin, and no index of their shards; download "
      "the model's weights too",
      folder.string());
}

/// Masks and rotary tables, which older versions saved although they follow from the config.
bool is_buffer(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

struct Weights {
  FoundTensors tensors;
  std::vector<ZipRecord> records;
  std::string_view prefix;

  void add(const std::string& name, const FileMatrix& matrix) {
    const bool whole = name.starts_with(prefix) || name == kOutputName;
    tensors.add(whole ? name : std::string(prefix) + name, TiledMatrix(matrix));
  }

  void add_safetensors(const Path& path) {
    const auto reader = treating_errors_as_damage([&] { return SafetensorsReader(path); });
    const auto file = std::make_shared<const Path>(path);
    for (const SafetensorsEntry& entry : reader.entries()) {
      if (is_buffer(entry.name)) continue;
      add(entry.name, {file, entry.offset, entry.dtype, entry.shape(), entry.shape().cols});
    }
  }

  void add_pickled(const Path& path) {
    const TorchFile file = TorchFile::open(path);
    records.insert(records.end(), file.records().begin(), file.records().end());
    const PickleValue& state = file.root().value();
    for (const auto& [key, value] : state.entries) {
      if (is_buffer(key->text)) continue;
      const auto tensor = file.tensor(*value, key->text);
      if (!tensor) fail("{}: `{}` is no tensor; is it a state dict?", path.string(), key->text);
      add(key->text, tensor->matrix(key->text));
    }
  }
};

/// A tied matrix may be stored under either of its names, or under both.
void merge_tied_output(FoundTensors& found, const std::string& embedding) {
  const auto output = found.matrices.find(kOutputName);
  if (output == found.matrices.end()) return;
  if (!found.matrices.contains(embedding)) {
    found.add(embedding, output->second);
  } else if (!found.at(embedding).same_values(output->second)) {
    fail("{}: config.json ties {} to {}, but they differ; set tie_word_embeddings to false",
         found.origin, kOutputName, embedding);
  }
  found.matrices.erase(output);
}

}  // namespace

std::unique_ptr<Checkpoint> open(const Path& folder) {
  const ModelConfig config = read_config(folder / kConfigName);
  Weights weights{.tensors = {folder.string()}, .prefix = body_prefix(config.architecture)};
  for (const Path& file : weight_files(folder)) {
    if (file.extension() == ".safetensors") {
      weights.add_safetensors(file);
    } else {
      weights.add_pickled(file);
    }
  }

  const std::vector<ForeignTensor> tensors = model_tensors(config);
  if (config.model.tied_output) merge_tied_output(weights.tensors, tensors.front().name);
  Importer importer({.format = CheckpointFormat::hugging_face,
                     .folder = folder,
                     .model = config.model,
                     .tokenizer = find_tokenizer(folder),
                     .chat_template = find_template_copy(folder)});
  for (const ForeignTensor& tensor : tensors) importer.place(tensor, weights.tensors.take(tensor));
  weights.tensors.expect_none_left();
  return std::move(importer).finish(std::move(weights.records));
}

}  // namespace bevatron::hugging_face

#include "retrieval/embed/bert_folder.h"

#include <algorithm>
#include <array>

#include "checkpoint/json_fields.h"
#include "checkpoint/safetensors.h"
#include "formats/foreign/foreign_tensor.h"
#include "formats/torch/torch_reader.h"

namespace bevatron::retrieval {
namespace {

constexpr int64_t kMaxLayers = 1 << 10;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxVocabulary = 1 << 28;

struct Module {
  std::string_view ours;
  std::string_view bert;
  std::string_view distilled;
};

constexpr auto kModules = std::to_array<Module>({
    {"embedding.words", "embeddings.word_embeddings", "embeddings.word_embeddings"},
    {"embedding.positions", "embeddings.position_embeddings", "embeddings.position_embeddings"},
    {"embedding.types", "embeddings.token_type_embeddings", ""},
    {"embedding_norm", "embeddings.LayerNorm", "embeddings.LayerNorm"},
    {"attention.query", "attention.self.query", "attention.q_lin"},
    {"attention.key", "attention.self.key", "attention.k_lin"},
    {"attention.value", "attention.self.value", "attention.v_lin"},
    {"attention.output", "attention.output.dense", "attention.out_lin"},
    {"attention_norm", "attention.output.LayerNorm", "sa_layer_norm"},
    {"mlp.up", "intermediate.dense", "ffn.lin1"},
    {"mlp.down", "output.dense", "ffn.lin2"},
    {"mlp_norm", "output.LayerNorm", "output_layer_norm"},
});

std::string their_name(std::string_view ours, bool distilled) {
  std::string name;
  if (const auto within = split_layer_name(ours, "layers.")) {
    name = fmt::format("{}.layer.{}.", distilled ? "transformer" : "encoder", within->layer);
    ours = within->rest;
  }
  const size_t dot = ours.rfind('.');
  const auto* module = std::ranges::find(kModules, ours.substr(0, dot), &Module::ours);
  require(module != kModules.end(), "each tensor of the encoder has a name in transformers");
  return name.append(distilled ? module->distilled : module->bert).append(ours.substr(dot));
}

Activation read_activation(const std::optional<JsonField>& field) {
  const std::string name = field ? field->as<std::string>() : "gelu";
  if (name == "gelu") return Activation::gelu_erf;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return Activation::gelu_tanh;
  field->refuse("only gelu, gelu_new and gelu_pytorch_tanh are supported");
}

BertConfig read_sizes(const JsonField& file, bool distilled) {
  const auto size = [&](std::string_view bert, std::string_view other, int64_t most) {
    return file[distilled ? other : bert].integer_in(1, most);
  };
  const BertConfig config{
      .layers = size("num_hidden_layers", "n_layers", kMaxLayers),
      .hidden = size("hidden_size", "dim", kMaxWidth),
      .heads = size("num_attention_heads", "n_heads", kMaxWidth),
      .mlp_width = size("intermediate_size", "hidden_dim", kMaxWidth),
      .vocab_size = file["vocab_size"].integer_in(1, kMaxVocabulary),
      .max_positions = file["max_position_embeddings"].integer_in(3, kMaxWidth),
      .token_types = distilled ? 0 : file["type_vocab_size"].integer_in(1, kMaxWidth),
      .activation = read_activation(file.find(distilled ? "activation" : "hidden_act")),
      .norm_epsilon = file.get("layer_norm_eps", 1e-12)};
  if (config.hidden % config.heads != 0) {
    file[distilled ? "n_heads" : "num_attention_heads"].refuse("it must divide the hidden size");
  }
  if (file.get<std::string>("position_embedding_type", "absolute") != "absolute") {
    file["position_embedding_type"].refuse("only absolute positions are supported");
  }
  if (file.get("is_decoder", false)) file["is_decoder"].refuse("an encoder is needed");
  return config;
}

Pooling read_pooling_mode(const JsonField& file) {
  std::vector<std::string> modes;
  for (const auto& [key, value] : file.members()) {
    if (key == "pooling_mode") modes.push_back(value.as<std::string>());
    if (key.starts_with("pooling_mode_") && value.as<bool>()) modes.push_back(key);
  }
  const std::string mode = modes.size() == 1 ? modes[0] : "";
  if (mode == "mean" || mode == "pooling_mode_mean_tokens") return Pooling::mean;
  if (mode == "cls" || mode == "pooling_mode_cls_token") return Pooling::cls;
  file.refuse("only the mean or [CLS] is supported; choose one with --retro-bert-pooling");
}

/// The steps that sentence-transformers takes after the encoder.
void read_modules(const Path& folder, BertConfig& config) {
  if (!std::filesystem::exists(folder / "modules.json")) return;
  for (const JsonField& module : JsonField::read(folder / "modules.json").items()) {
    const auto type = module["type"].as<std::string>();
    if (type.ends_with(".Pooling")) {
      const Path file = folder / module["path"].as<std::string>() / "config.json";
      if (!std::filesystem::exists(file)) {
        fail("modules.json names {}, which is missing; download it, or give --retro-bert-pooling",
             file.string());
      }
      config.pooling = read_pooling_mode(JsonField::read(file));
    } else if (type.ends_with(".Normalize")) {
      config.unit_length = true;
    } else if (!type.ends_with(".Transformer")) {
      module["type"].refuse("that step is not supported; --retro-bert-pooling mean leaves it out");
    }
  }
}

}  // namespace

BertFolder::BertFolder(const Path& folder, Pooling pooling) : path_(folder) {
  if (!std::filesystem::exists(folder / "config.json")) {
    fail(
        "--retro-embedder {0}: there is no {0}/config.json; name the folder of a downloaded "
        "Hugging Face model, or lexical",
        folder.string());
  }
  const JsonField file = JsonField::read(folder / "config.json");
  const auto type = file["model_type"].as<std::string>();
  distilled_ = type == "distilbert";
  if (type != "bert" && !distilled_) {
    file["model_type"].refuse("--retro-embedder takes bert or distilbert");
  }
  config_ = read_sizes(file, distilled_);
  if (pooling == Pooling::automatic) {
    read_modules(folder, config_);
  } else {
    config_.pooling = pooling;
  }
  find_weights();
}

void BertFolder::find_weights() {
  if (weights_file_ = path_ / "model.safetensors"; std::filesystem::exists(weights_file_)) {
    const SafetensorsReader reader(weights_file_);
    const auto file = std::make_shared<const Path>(weights_file_);
    for (const SafetensorsEntry& entry : reader.entries()) {
      add_weight(entry.name, {file, entry.offset, entry.dtype, entry.shape(), entry.shape().cols});
    }
  } else if (weights_file_ = path_ / "pytorch_model.bin"; std::filesystem::exists(weights_file_)) {
    const TorchFile file = TorchFile::open(weights_file_);
    const PickleValue& state = file.root().value();
    for (const auto& [key, value] : state.entries) {
      const auto tensor = file.tensor(*value, key->text);
      if (tensor) add_weight(key->text, tensor->matrix(key->text));
    }
  } else {
    fail("{} has no model.safetensors or pytorch_model.bin; download the model's weights too",
         path_.string());
  }
}

void BertFolder::add_weight(std::string name, const FileMatrix& matrix) {
  const std::string_view body = distilled_ ? "distilbert." : "bert.";
  if (name.starts_with(body)) name.erase(0, body.size());
  // The first models came from TensorFlow, and kept its names for a norm's parameters.
  const size_t last = name.rfind('.') + 1;
  if (name.ends_with(".gamma")) name.replace(last, name.npos, "weight");
  if (name.ends_with(".beta")) name.replace(last, name.npos, "bias");
  weights_[name] = matrix;
}

void BertFolder::read(std::string_view name, const Tensor& into) const {
  const std::string theirs = their_name(name, distilled_);
  const auto found = weights_.find(theirs);
  if (found == weights_.end()) fail("{} lacks the tensor {}", weights_file_.string(), theirs);
  const Shape shape = found->second.shape;
  if (shape != into.shape()) {
    fail("{}: {} is {} x {}, but config.json makes it {} x {}", weights_file_.string(), theirs,
         shape.rows, shape.cols, into.rows(), into.cols());
  }
  TiledMatrix(found->second).read(0, 0, into);
}

}  // namespace bevatron::retrieval

#include "formats/hugging_face/layer_keys.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"

namespace bevatron::hugging_face {
namespace {

struct ActivationName {
  const char* name;
  Activation function;
};

/// The first name of each function is the one that is written.
constexpr auto kActivationNames = std::to_array<ActivationName>({
    {"silu", Activation::silu},
    {"swish", Activation::silu},
    {"gelu", Activation::gelu_erf},
    {"gelu_python", Activation::gelu_erf},
    {"gelu_pytorch_tanh", Activation::gelu_tanh},
    {"gelu_python_tanh", Activation::gelu_tanh},
    {"gelu_new", Activation::gelu_tanh},
    {"gelu_fast", Activation::gelu_tanh},
    {"gelu_accurate", Activation::gelu_tanh},
    {"quick_gelu", Activation::quick_gelu},
    {"relu", Activation::relu},
    {"relu2", Activation::squared_relu},
    {"sigmoid", Activation::sigmoid},
});

}  // namespace

Activation read_activation_key(const JsonField& config, const char* key, Activation fallback) {
  const auto field = config.find(key);
  if (!field) return fallback;
  const auto* known =
      std::ranges::find(kActivationNames, field->as<std::string>(), &ActivationName::name);
  if (known != kActivationNames.end()) return known->function;
  field->refuse(
      "only silu, gelu and its tanh forms, quick_gelu, relu, relu2 and sigmoid are supported");
}

const char* activation_key_value(Activation activation) {
  return std::ranges::find(kActivationNames, ungated(activation), &ActivationName::function)->name;
}

void read_attention_bias(const JsonField& config, ModelSpec& model, bool fallback) {
  model.qkv_bias = config.get("attention_bias", fallback);
  model.output_bias = model.qkv_bias ? OutputBias::present : OutputBias::absent;
}

void write_attention_bias(const ModelSpec& model, OrderedJson& config) {
  config["attention_bias"] = model.qkv_bias || model.has_output_bias();
}

int64_t window_size(const JsonField& config, int64_t fallback) {
  return size(config, "sliding_window", config.has("sliding_window") ? 0 : fallback);
}

void write_window_size(const ModelSpec& model, OrderedJson& config) {
  config["sliding_window"] =
      model.attention_window > 0 ? OrderedJson(model.attention_window) : OrderedJson();
}

std::optional<LayerSet> listed_layers(const JsonField& config, int64_t layers,
                                      std::string_view kind) {
  const auto listed = config.find("layer_types");
  if (!listed) return std::nullopt;
  const std::vector<JsonField> types = listed->items();
  if (std::ssize(types) != layers) listed->refuse(fmt::format("the model has {} layers", layers));
  return LayerSet::where(layers, [&](int64_t layer) {
    const auto type = types[layer].as<std::string>();
    if (type != kind && type != "full_attention")
      types[layer].refuse(fmt::format("only full_attention and {} are supported", kind));
    return type == kind;
  });
}

void read_layer_types(const JsonField& config, int64_t window, const LayerSet& usually_full,
                      ModelSpec& model) {
  const auto windowed = listed_layers(config, model.layers, "sliding_attention");
  if (windowed && !windowed->empty() && window == 0) {
    config["layer_types"].items()[*windowed->numbers.begin()].refuse(
        "the model has no sliding_window in use");
  }
  model.attention_window = window;
  model.layers_without_window = windowed ? windowed->others(model.layers) : usually_full;
}

void write_layer_types(const ModelSpec& model, OrderedJson& config) {
  write_window_size(model, config);
  OrderedJson& types = config["layer_types"] = OrderedJson::array();
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    types.push_back(model.has_window(layer) ? "sliding_attention" : "full_attention");
  }
}

void read_optional_window(const JsonField& config, ModelSpec& model) {
  const auto first = config.get<int64_t>("max_window_layers", 28);
  read_layer_types(config, config.get("use_sliding_window", false) ? window_size(config, 4096) : 0,
                   LayerSet::where(model.layers, [&](int64_t layer) { return layer < first; }),
                   model);
}

void write_optional_window(const ModelSpec& model, OrderedJson& config) {
  write_layer_types(model, config);
  config["use_sliding_window"] = model.attention_window > 0;
  int64_t first = 0;
  while (first < model.layers && !model.has_window(first)) ++first;
  config["max_window_layers"] = first;
}

}  // namespace bevatron::hugging_face

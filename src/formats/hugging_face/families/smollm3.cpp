#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

namespace {

/// Despite its name, no_rope_layers has 1 for each layer that has rotary positions.
constexpr LayerSpelling kNoRopeLayers{.one_names_members = false};

LayerSet read_layers_without_rotary(const JsonField& config, int64_t layers) {
  const auto listed = config.find("no_rope_layers");
  if (!listed) return LayerSet::every(layers, size(config, "no_rope_layer_interval", 4));
  std::vector<int64_t> digits;
  for (const JsonField& item : listed->items()) digits.push_back(item.integer_in(0, 1));
  if (std::ssize(digits) < layers) listed->refuse(fmt::format("the model has {} layers", layers));
  digits.resize(layers);
  return kNoRopeLayers.of_digits(digits);
}

}  // namespace

Family smollm3() {
  const LlamaDefaults defaults{.layers = 36,
                               .hidden = 2048,
                               .heads = 16,
                               .kv_groups = 4,
                               .vocab_size = 128256,
                               .max_positions = 32768,
                               .tied_output = true,
                               .padding_id = 128004,
                               .rotary = {.base = 2e6}};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.linear_bias = config.get("mlp_bias", false);
    read_attention_bias(config, model);
    model.layers_without_rotary = read_layers_without_rotary(config, model.layers);
    const LayerSet windowed =
        config.get("use_sliding_window", false) ? model.layers_without_rotary : LayerSet();
    read_layer_types(config, window_size(config, 0), windowed.others(model.layers), model);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    config["mlp_bias"] = model.linear_bias;
    write_attention_bias(model, config);
    config["no_rope_layers"] = kNoRopeLayers.digits(model.layers_without_rotary, model.layers);
    config["use_sliding_window"] = model.attention_window > 0;
    write_layer_types(model, config);
  };
  Family family = llama_like("smollm3", "SmolLM3ForCausalLM", defaults, {read, write});
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms &&
           (!model.layers_without_rotary.empty() || !model.layers_without_window.empty());
  };
  return family;
}

}  // namespace bevatron::hugging_face

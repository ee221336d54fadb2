#include "formats/hugging_face/tensors.h"

#include <algorithm>
#include <array>

#include "models/vision/tensors.h"

namespace bevatron::hugging_face {
namespace {

struct Module {
  std::string_view ours;
  std::string_view gpt2;
  std::string_view llama;
};

// Modules that share a name are stacked into one tensor.
constexpr auto kModules = std::to_array<Module>({
    {"embedding.words", "wte", "embed_tokens"},
    {"embedding.positions", "wpe", ""},
    {"attention_norm", "ln_1", "input_layernorm"},
    {"attention.query", "attn.c_attn", "self_attn.q_proj"},
    {"attention.key", "attn.c_attn", "self_attn.k_proj"},
    {"attention.value", "attn.c_attn", "self_attn.v_proj"},
    {"attention.output", "attn.c_proj", "self_attn.o_proj"},
    {"mlp_norm", "ln_2", "post_attention_layernorm"},
    {"mlp.gate", "", "mlp.gate_proj"},
    {"mlp.up", "mlp.c_fc", "mlp.up_proj"},
    {"mlp.down", "mlp.c_proj", "mlp.down_proj"},
    {"final_norm", "ln_f", "norm"},
});

std::string their_name(std::string_view ours, Architecture architecture) {
  if (ours == "output.weight") return std::string(kOutputName);
  const bool gpt2 = architecture == Architecture::gpt2;
  std::string name(body_prefix(architecture));
  if (const auto within = split_layer_name(ours, "layers.")) {
    name += fmt::format("{}.{}.", gpt2 ? "h" : "layers", within->layer);
    ours = within->rest;
  }
  const size_t dot = ours.rfind('.');
  const auto* module = std::ranges::find(kModules, ours.substr(0, dot), &Module::ours);
  require(module != kModules.end(), "a tensor has no name in transformers");
  return name.append(gpt2 ? module->gpt2 : module->llama).append(ours.substr(dot));
}

}  // namespace

std::string_view body_prefix(Architecture architecture) {
  return architecture == Architecture::gpt2 ? "transformer." : "model.";
}

std::vector<ForeignTensor> model_tensors(const ModelConfig& config) {
  std::vector<ForeignTensor> tensors;
  for (const auto& [ours, shape] : logical_tensors(config.model)) {
    if (is_vision_tensor(ours)) continue;
    const std::string name = their_name(ours, config.architecture);
    auto tensor = std::ranges::find(tensors.rbegin(), tensors.rend(), name, &ForeignTensor::name);
    if (tensor == tensors.rend()) {
      const bool vector = ours.ends_with(".bias") || ours.ends_with("norm.weight");
      // GPT-2's linear layers are "Conv1D", which stores [in, out].
      const bool transposed =
          config.architecture == Architecture::gpt2 && ours.starts_with("layers.") && !vector;
      tensors.push_back({.name = name, .vector = vector, .transposed = transposed});
      tensor = tensors.rbegin();
    }
    tensor->stack(ours, {0, 0, shape});
  }
  return tensors;
}

}  // namespace bevatron::hugging_face

#include "formats/megatron/retro.h"

#include <algorithm>
#include <array>

#include "formats/megatron/arguments_reader.h"
#include "formats/megatron/tensors.h"

namespace bevatron::megatron {
namespace {

constexpr auto kLegacyNames = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"decoder.final_layernorm.", "final_norm."},
    {kLayerPrefix, "layers."},
    {kEncoderPrefix, "retriever.layers."},
    {"self_attention.linear_qkv.layer_norm_", "input_norm."},
    {"self_attention.linear_qkv.", "self_attention.query_key_value."},
    {"self_attention.linear_proj.", "self_attention.dense."},
    {"pre_cross_attn_layernorm.", "post_attention_norm."},
    {"cross_attention.attn.linear_q.", "inter_attention.query."},
    {"cross_attention.attn.linear_kv.", "inter_attention.key_value."},
    {"cross_attention.attn.linear_proj.", "inter_attention.dense."},
    {"mlp.linear_fc1.", "mlp.dense_h_to_4h."},
    {"mlp.linear_fc2.", "mlp.dense_4h_to_h."},
});

using NamedTensors = std::vector<std::pair<std::string, Pickled>>;

std::string legacy_name(std::string name, const NamedTensors& all) {
  constexpr std::string_view kMlpNorm = "mlp.linear_fc1.layer_norm_";
  if (const size_t at = name.find(kMlpNorm); at != name.npos) {
    const std::string sibling = name.substr(0, at) + "pre_cross_attn_layernorm.weight";
    const bool cross_attends = std::ranges::count(all, sibling, &NamedTensors::value_type::first);
    name.replace(at, kMlpNorm.size(),
                 cross_attends ? "post_inter_attention_norm." : "post_attention_norm.");
  }
  for (const auto& [core, legacy] : kLegacyNames) {
    if (const size_t at = name.find(core); at != name.npos) name.replace(at, core.size(), legacy);
  }
  return name;
}

}  // namespace

std::optional<RetroConfig> read_retro(const PickleFields& args, const FoundTensors& tensors,
                                      int64_t layers) {
  const std::string encoder =
      fmt::format("{}{}.{}", kLayerPrefix, first_cross_attention_layer(layers), kEncoderPrefix);
  int64_t encoder_layers = 0;
  while (tensors.matrices.contains(
      fmt::format("{}{}.mlp.linear_fc2.weight", encoder, encoder_layers))) {
    ++encoder_layers;
  }
  if (encoder_layers == 0 && !args.get("retro_add_retriever", false)) return std::nullopt;

  RetroConfig retro;
  retro.chunk_length =
      args.get("retro_chunk_length", args.get("retro_gpt_chunk_length", retro.chunk_length));
  retro.neighbours = args.get("retro_num_neighbors", retro.neighbours);
  retro.retrieved_chunks = args.get("retro_num_retrieved_chunks", retro.retrieved_chunks);
  retro.encoder_layers =
      encoder_layers > 0 ? encoder_layers : args.get("retro_encoder_layers", retro.encoder_layers);
  retro.encoder_hidden_dropout =
      args.get("retro_encoder_hidden_dropout", retro.encoder_hidden_dropout);
  retro.encoder_attention_dropout =
      args.get("retro_encoder_attention_dropout", retro.encoder_attention_dropout);
  // Megatron Core's model takes no notice of the gate.
  if (is_legacy(args)) {
    retro.attention_gate = args.get("retro_attention_gate", retro.attention_gate);
  }
  return retro;
}

void add_retro_doubts(const PickleFields& args, std::vector<Doubt>& doubts) {
  // Older versions leave the length to the project.
  if (args.has("retro_workdir") && !args.has("retro_chunk_length") &&
      !args.has("retro_gpt_chunk_length")) {
    doubts.push_back(Doubt::chunk_length);
  }
  if (!is_legacy(args)) doubts.push_back(Doubt::core_retro_encoder);
}

Pickled::Entries retro_arguments(const RetroConfig& retro) {
  return {{"retro_add_retriever", true},
          {"retro_chunk_length", retro.chunk_length},
          {"retro_num_neighbors", retro.neighbours},
          {"retro_num_retrieved_chunks", retro.retrieved_chunks},
          {"retro_encoder_layers", retro.encoder_layers},
          {"retro_encoder_hidden_dropout", retro.encoder_hidden_dropout},
          {"retro_encoder_attention_dropout", retro.encoder_attention_dropout},
          {"retro_attention_gate", retro.attention_gate}};
}

std::string with_cross_attention_norm_named(std::string_view key, const PickleValue& dict) {
  std::string name(key);
  for (const std::string_view norm : {"post_attention_norm.", "post_attention_layernorm."}) {
    const size_t at = name.find(norm);
    if (at != name.npos &&
        dict.find(name.substr(0, at) + "inter_attention.query.weight") != nullptr) {
      name.replace(at, norm.size(), "pre_cross_attn_layernorm.");
    }
  }
  return name;
}

Pickled legacy_model(const NamedTensors& tensors) {
  Pickled::Entries embedding;
  Pickled::Entries layers;
  Pickled::Entries model;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with("decoder.")) {
      layers.emplace_back(legacy_name(name, tensors), tensor);
      continue;
    }
    const Pickled module = Pickled::dict({{"weight", tensor}});
    if (name == kOutputName) {
      model.emplace_back("output_layer", module);
    } else {
      embedding.emplace_back(name == kEmbeddingName ? "word_embeddings" : "position_embeddings",
                             module);
    }
  }
  model.insert(model.begin(),
               {{"embedding", Pickled::dict(embedding)}, {"encoder", Pickled::dict(layers)}});
  return Pickled::dict({{"language_model", Pickled::dict(model)}});
}

}  // namespace bevatron::megatron

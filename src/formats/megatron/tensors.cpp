#include "formats/megatron/tensors.h"

#include <algorithm>
#include <array>
#include <utility>

#include "formats/megatron/vision.h"

namespace bevatron::megatron {
namespace {

class SliceBuilder {
 public:
  SliceBuilder(const ModelSpec& model, const ModelSlice& slice) : model_(model), slice_(slice) {}

  std::vector<Parameter> build() && {
    if (slice_.has_embedding) {
      add_vocabulary(kEmbeddingName, "embedding.words.weight");
      if (model_.positions == PositionKind::learned) {
        add_replicated("embedding.position_embeddings.weight", "embedding.positions.weight",
                       {model_.max_positions, model_.hidden}, false);
      }
    }
    for (int64_t layer = 0; layer < slice_.layers; ++layer) add_decoder_layer(layer);
    if (slice_.has_head) {
      add_norm("decoder.final_layernorm.", "final_norm.");
      if (!model_.tied_output) {
        add_vocabulary(kOutputName, "output.weight");
      } else if (!slice_.has_embedding) {
        add_vocabulary(kOutputName, "embedding.words.weight");
        parameters_.back().duplicate = true;
      }
    }
    return std::move(parameters_);
  }

 private:
  /// `stride` rows of a logical tensor, for each of a linear layer's groups.
  struct Part {
    std::string module;
    int64_t stride;
  };

  void add_decoder_layer(int64_t within_slice) {
    const int64_t layer = slice_.first_layer + within_slice;
    const std::string theirs = fmt::format("{}{}.", kLayerPrefix, within_slice);
    add_layer(theirs, fmt::format("layers.{}.", layer),
              model_.retro && has_cross_attention(layer, model_.layers));
    if (!model_.retro || layer != first_cross_attention_layer(model_.layers)) return;
    for (int64_t inner = 0; inner < model_.retro->encoder_layers; ++inner) {
      add_layer(fmt::format("{}{}{}.", theirs, kEncoderPrefix, inner),
                fmt::format("{}{}.", kEncoderLayers, inner), inner == 0);
    }
  }

  void add_cross_attention(const std::string& theirs, const std::string& ours) {
    const int64_t head = model_.head_size;
    const int64_t heads = model_.heads / slice_.tp;
    add_norm(theirs + "pre_cross_attn_layernorm.", ours + "cross_attention_norm.");
    add_split_by_columns(theirs + "cross_attention.attn.linear_proj.",
                         ours + "cross_attention.output.", model_.heads * head);
    add_split_by_rows(theirs + "cross_attention.attn.linear_q.", 1,
                      {{ours + "cross_attention.query.", heads * head}}, model_.linear_bias);
    add_split_by_rows(
        theirs + "cross_attention.attn.linear_kv.", heads,
        {{ours + "cross_attention.key.", head}, {ours + "cross_attention.value.", head}},
        model_.linear_bias);
  }

  void add_layer(const std::string& theirs, const std::string& ours, bool cross_attention) {
    const int64_t head = model_.head_size;
    const bool local = slice_.layer_kind == LayerKind::local;

    if (local) add_norm(theirs + "input_layernorm.", ours + "attention_norm.");
    if (model_.softmax == SoftmaxKind::learnable) {
      const int64_t heads = model_.heads / slice_.tp;
      add(theirs + "self_attention.core_attention.softmax_offset", true)
          .stack(ours + "attention.sinks.weight", {slice_.tp_rank * heads, 0, {heads}});
    }
    add_split_by_columns(theirs + "self_attention.linear_proj.", ours + "attention.output.",
                         model_.heads * head);
    if (!local)
      add_norm(theirs + "self_attention.linear_qkv.layer_norm_", ours + "attention_norm.");
    const int64_t queries = model_.heads / model_.kv_groups * head;
    std::vector<Part> group{{ours + "attention.query.", queries},
                            {ours + "attention.key.", head},
                            {ours + "attention.value.", head}};
    if (model_.attention_gate) group.insert(group.begin() + 1, {ours + "attention.gate.", queries});
    add_split_by_rows(theirs + "self_attention.linear_qkv.", model_.kv_groups / slice_.tp, group,
                      model_.qkv_bias);
    if (model_.qk_norm) {
      add_norm(theirs + "self_attention.q_layernorm.", ours + "attention.query_norm.", head);
      add_norm(theirs + "self_attention.k_layernorm.", ours + "attention.key_norm.", head);
    }
    if (cross_attention) add_cross_attention(theirs, ours);

    add_norm(theirs + (local ? "pre_mlp_layernorm." : "mlp.linear_fc1.layer_norm_"),
             ours + "mlp_norm.");
    const int64_t width = model_.ffn_hidden / slice_.tp;
    std::vector<Part> inputs{{ours + "mlp.up.", width}};
    if (is_gated(model_.activation)) inputs.insert(inputs.begin(), {ours + "mlp.gate.", width});
    add_split_by_rows(theirs + "mlp.linear_fc1.", 1, inputs, model_.linear_bias);
    add_split_by_columns(theirs + "mlp.linear_fc2.", ours + "mlp.down.", model_.ffn_hidden);
  }

  ForeignTensor& add(std::string name, bool vector) {
    return parameters_.emplace_back(Parameter{{std::move(name), vector}}).tensor;
  }

  void add_replicated(std::string theirs, std::string ours, Shape shape, bool vector = true) {
    add(std::move(theirs), vector).stack(std::move(ours), {0, 0, shape});
    parameters_.back().duplicate = slice_.tp_rank > 0;
  }

  void add_norm(const std::string& theirs, const std::string& ours) {
    add_norm(theirs, ours, model_.hidden);
  }

  void add_norm(const std::string& theirs, const std::string& ours, int64_t width) {
    add_replicated(theirs + "weight", ours + "weight", {width});
    if (model_.norm.kind == NormKind::layer)
      add_replicated(theirs + "bias", ours + "bias", {width});
  }

  void add_vocabulary(std::string_view theirs, std::string ours) {
    const int64_t rows = slice_.padded_vocab / slice_.tp;
    const int64_t first = slice_.tp_rank * rows;
    const int64_t real = std::clamp<int64_t>(model_.vocab_size - first, 0, rows);
    ForeignTensor& tensor = add(std::string(theirs), false);
    tensor.averaged = {ours, {0, 0, {model_.vocab_size, model_.hidden}}};
    tensor.stack(std::move(ours), {first, 0, {real, model_.hidden}});
    tensor.shape.rows = rows;
  }

  /// This rank has `groups` groups, and each is a run of rows from every part in turn.
  void add_split_by_rows(const std::string& theirs, int64_t groups, const std::vector<Part>& parts,
                         bool has_bias) {
    for (const bool bias : {false, true}) {
      if (bias && !has_bias) return;
      const char* kind = bias ? "bias" : "weight";
      ForeignTensor& tensor = add(theirs + kind, bias);
      for (int64_t group = slice_.tp_rank * groups; group < (slice_.tp_rank + 1) * groups;
           ++group) {
        for (const auto& [module, stride] : parts) {
          tensor.stack(module + kind, {group * stride, 0, {stride, bias ? 1 : model_.hidden}});
        }
      }
    }
  }

  void add_split_by_columns(const std::string& theirs, const std::string& ours, int64_t inputs) {
    const int64_t cols = inputs / slice_.tp;
    add(theirs + "weight", false)
        .stack(ours + "weight", {0, slice_.tp_rank * cols, {model_.hidden, cols}});
    if (model_.linear_bias) add_replicated(theirs + "bias", ours + "bias", {model_.hidden});
  }

  const ModelSpec& model_;
  const ModelSlice& slice_;
  std::vector<Parameter> parameters_;
};

using Rename = std::pair<std::string_view, std::string_view>;

// Applied in order, to the start of a key.
constexpr auto kModelRenames = std::to_array<Rename>({
    {"module.", ""},
    {"language_model.", ""},
    {"encoder.", "decoder."},
    {"transformer.", "decoder."},
    {"decoder.final_norm.", "decoder.final_layernorm."},
});

// Applied in order, to what follows a layer's number.
constexpr auto kLayerRenames = std::to_array<Rename>({
    {"attention.", "self_attention."},
    {"input_norm.", "self_attention.linear_qkv.layer_norm_"},
    {"input_layernorm.", "self_attention.linear_qkv.layer_norm_"},
    {"self_attention.query_key_value.", "self_attention.linear_qkv."},
    {"self_attention.layernorm_qkv.", "self_attention.linear_qkv."},
    {"self_attention.dense.", "self_attention.linear_proj."},
    {"self_attention.proj.", "self_attention.linear_proj."},
    {"post_attention_norm.", "mlp.linear_fc1.layer_norm_"},
    {"post_attention_layernorm.", "mlp.linear_fc1.layer_norm_"},
    {"post_inter_attention_norm.", "mlp.linear_fc1.layer_norm_"},
    {"post_inter_attention_layernorm.", "mlp.linear_fc1.layer_norm_"},
    {"pre_mlp_layernorm.norm.", "mlp.linear_fc1.layer_norm_"},
    {"pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"},
    {"inter_attention.query.", "cross_attention.attn.linear_q."},
    {"inter_attention.key_value.", "cross_attention.attn.linear_kv."},
    {"inter_attention.dense.", "cross_attention.attn.linear_proj."},
    {"retriever.layers.", kEncoderPrefix},
    {"layernorm_mlp.layer_norm_", "mlp.linear_fc1.layer_norm_"},
    {"mlp.dense_h_to_4h.", "mlp.linear_fc1."},
    {"layernorm_mlp.fc1_", "mlp.linear_fc1."},
    {"mlp.dense_4h_to_h.", "mlp.linear_fc2."},
    {"layernorm_mlp.fc2_", "mlp.linear_fc2."},
});

std::string renamed(std::string_view key, std::span<const Rename> renames) {
  std::string name(key);
  for (const auto& [from, to] : renames) {
    if (name.starts_with(from)) name.replace(0, from.size(), to);
  }
  return name;
}

}  // namespace

std::string rank_folder_name(int64_t tp_rank, int64_t stage, bool staged) {
  return fmt::format("mp_rank_{:02}{}", tp_rank, staged ? fmt::format("_{:03}", stage) : "");
}

std::vector<Parameter> slice_parameters(const ModelSpec& model, const ModelSlice& slice) {
  return SliceBuilder(model, slice).build();
}

std::string core_name(std::string_view key) {
  std::string name = renamed(key, kModelRenames);
  const std::string prefix =
      fmt::format("{}{}", name.starts_with(kVisionPrefix) ? kVisionPrefix : "", kLayerPrefix);
  const auto within = split_layer_name(name, prefix);
  if (!within) return name;
  std::string rest = renamed(within->rest, kLayerRenames);
  if (const auto inner = split_layer_name(rest, kEncoderPrefix)) {
    rest =
        fmt::format("{}{}.{}", kEncoderPrefix, inner->layer, renamed(inner->rest, kLayerRenames));
  }
  return fmt::format("{}{}.{}", prefix, within->layer, rest);
}

bool is_buffer(std::string_view key) {
  return key.find("_extra_state") != key.npos || key.ends_with("inv_freq");
}

}  // namespace bevatron::megatron

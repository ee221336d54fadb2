#include "formats/megatron/tensors.h"

#include <algorithm>
#include <utility>

namespace bevatron::megatron {
namespace {

class SliceBuilder {
 public:
  SliceBuilder(const ModelSpec& model, const ModelSlice& slice)
      : model_(model),
        slice_(slice),
        dense_{slice.grid.tp, slice.tp_rank(), slice.rank >= slice.grid.tp} {}

  std::vector<Parameter> build() && {
    if (slice_.has_embedding) {
      add_vocabulary(kEmbeddingName, "embedding.words.weight");
      if (model_.positions == PositionKind::learned) {
        add_replicated("embedding.position_embeddings.weight", "embedding.positions.weight",
                       {model_.max_positions, model_.hidden}, false);
      }
    }
    const bool looks_ahead =
        slice_.has_look_ahead.value_or(slice_.has_head) && model_.look_ahead.depths > 0;
    if (looks_ahead && !slice_.has_embedding) add_copy_of_words(kEmbeddingName);
    for (int64_t layer = 0; layer < slice_.layers; ++layer) add_decoder_layer(layer);
    if (slice_.has_final_norm.value_or(slice_.has_head))
      add_norm("decoder.final_layernorm.", "final_norm.");
    for (int64_t depth = 0; looks_ahead && depth < model_.look_ahead.modules(); ++depth)
      add_look_ahead(depth);
    if (slice_.has_head) {
      if (!model_.tied_output) {
        add_vocabulary(kOutputName, "output.weight");
      } else if (!slice_.has_embedding) {
        add_copy_of_words(kOutputName);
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

  /// This rank's place among those that share a layer.
  struct Share {
    int64_t ranks = 1;
    int64_t rank = 0;
    bool duplicate = false;
  };

  void add_decoder_layer(int64_t within_slice) {
    const int64_t layer = slice_.first_layer + within_slice;
    const std::string theirs = fmt::format("{}{}.", kLayerPrefix, within_slice);
    add_layer(theirs, fmt::format("layers.{}.", layer),
              model_.retro && has_cross_attention(layer, model_.layers),
              model_.expert_layers.contains(layer));
    if (!model_.retro || layer != first_cross_attention_layer(model_.layers)) return;
    for (int64_t inner = 0; inner < model_.retro->encoder_layers; ++inner) {
      add_layer(fmt::format("{}{}{}.", theirs, kEncoderPrefix, inner),
                fmt::format("{}{}.", kEncoderLayers, inner), inner == 0, false);
    }
  }

  void add_cross_attention(const std::string& theirs, const std::string& ours) {
    const int64_t head = model_.head_size;
    const int64_t heads = model_.heads / dense_.ranks;
    add_norm(theirs + "pre_cross_attn_layernorm.", ours + "cross_attention_norm.");
    add_output(theirs + "cross_attention.attn.linear_proj.", ours + "cross_attention.output.",
               model_.heads * head);
    add_split_by_rows(dense_, theirs + "cross_attention.attn.linear_q.", 1,
                      {{ours + "cross_attention.query.", heads * head}}, model_.linear_bias);
    add_split_by_rows(
        dense_, theirs + "cross_attention.attn.linear_kv.", heads,
        {{ours + "cross_attention.key.", head}, {ours + "cross_attention.value.", head}},
        model_.linear_bias);
  }

  void add_look_ahead(int64_t depth) {
    const std::string theirs = fmt::format("{}{}.", kMtpPrefix, depth);
    const std::string ours = fmt::format("{}{}.", kLookAheadPrefix, depth);
    add_norm(theirs + "enorm.", ours + "embedding_norm.");
    add_norm(theirs + "hnorm.", ours + "state_norm.");
    add_rows(theirs + "eh_proj.", ours + "projection.", {model_.hidden, 2 * model_.hidden});
    add_layer(theirs + std::string(kMtpLayer), ours + "layer.", false,
              model_.expert_layers.contains(model_.layers - 1));
    add_norm(theirs + "final_layernorm.", ours + "final_norm.");
  }

  bool local() const { return slice_.layer_kind == LayerKind::local; }

  void add_layer(const std::string& theirs, const std::string& ours, bool cross_attention,
                 bool experts) {
    if (local() || model_.latent) add_norm(theirs + "input_layernorm.", ours + "attention_norm.");
    if (model_.softmax == SoftmaxKind::learnable) {
      const int64_t heads = model_.heads / dense_.ranks;
      add(dense_, theirs + "self_attention.core_attention.softmax_offset", true)
          .stack(ours + "attention.sinks.weight", {dense_.rank * heads, 0, {heads}});
    }
    if (model_.latent) {
      add_latent_attention(theirs + "self_attention.", ours + "attention.", *model_.latent);
    } else {
      add_attention(theirs + "self_attention.", ours);
    }
    if (cross_attention) add_cross_attention(theirs, ours);

    add_norm(theirs + (local() || experts ? "pre_mlp_layernorm." : "mlp.linear_fc1.layer_norm_"),
             ours + "mlp_norm.");
    if (experts) return add_mixture(theirs, ours + "mlp.");
    add_mlp(theirs + "mlp.", ours + "mlp.", model_.ffn_hidden, model_.linear_bias);
  }

  void add_attention(const std::string& theirs, const std::string& ours) {
    const int64_t head = model_.head_size;
    add_output(theirs + "linear_proj.", ours + "attention.output.", model_.heads * head);
    if (!local()) add_norm(theirs + "linear_qkv.layer_norm_", ours + "attention_norm.");
    const int64_t queries = model_.heads / model_.kv_groups * head;
    std::vector<Part> group{{ours + "attention.query.", queries},
                            {ours + "attention.key.", head},
                            {ours + "attention.value.", head}};
    if (model_.attention_gate) group.insert(group.begin() + 1, {ours + "attention.gate.", queries});
    add_split_by_rows(dense_, theirs + "linear_qkv.", model_.kv_groups / dense_.ranks, group,
                      model_.qkv_bias);
    if (!model_.qk_norm) return;
    add_norm(theirs + "q_layernorm.", ours + "attention.query_norm.", head);
    add_norm(theirs + "k_layernorm.", ours + "attention.key_norm.", head);
  }

  void add_latent_attention(const std::string& theirs, const std::string& ours,
                            const LatentShape& shape) {
    // Transformer Engine's down projections are whole on every rank.
    const auto add_pair = [&](const std::string& letters, const std::string& name, int64_t latent,
                              int64_t extra_rows, int64_t head_rows) {
      const std::string stem = theirs + "linear_" + letters;
      const Shape down{latent + extra_rows, model_.hidden};
      if (local()) {
        add_rows(stem + "_down_proj.", ours + name + "_down.", down);
      } else {
        add_replicated(stem + "_down_proj.weight", ours + name + "_down.weight", down, false);
        if (shape.normed) add_norm(stem + "_up_proj.layer_norm_", ours + name + "_norm.", latent);
      }
      add_rows(stem + "_up_proj.", ours + name + "_up.", {model_.heads * head_rows, latent});
    };
    add_output(theirs + "linear_proj.", ours + "output.", model_.heads * shape.value_size);
    if (shape.query_rank > 0) {
      add_pair("q", "query", shape.query_rank, 0, model_.head_size);
    } else {
      add_rows(theirs + "linear_q_proj.", ours + "query.",
               {model_.heads * model_.head_size, model_.hidden});
    }
    add_pair("kv", "key_value", shape.key_value_rank, shape.rotary_size,
             shape.plain_size + shape.value_size);
    if (!local() || !shape.normed) return;
    if (shape.query_rank > 0)
      add_norm(theirs + "q_layernorm.", ours + "query_norm.", shape.query_rank);
    add_norm(theirs + "kv_layernorm.", ours + "key_value_norm.", shape.key_value_rank);
  }

  void add_mixture(const std::string& theirs, const std::string& ours) {
    const Mixture& mixture = model_.mixture;
    add_replicated(theirs + "mlp.router.weight", ours + "router.weight",
                   {mixture.experts, model_.hidden}, false);
    if (mixture.router_bias)
      add_replicated(theirs + "mlp.router.bias", ours + "router.bias", {mixture.experts});
    if (mixture.expert_bias)
      add_replicated(theirs + "mlp." + kExpertBiasName, ours + kExpertBiasName, {mixture.experts});
    add_experts(theirs, ours);
    if (mixture.shared_gate) {
      add_replicated(theirs + "mlp.shared_experts.gate_weight", ours + "shared_gate.weight",
                     {1, model_.hidden}, false);
    }
    if (mixture.shared_width > 0)
      add_mlp(theirs + "mlp.shared_experts.", ours + "shared.", mixture.shared_width, false);
  }

  void add_experts(const std::string& theirs, const std::string& ours) {
    const StageGrid& grid = slice_.grid;
    const Share share{grid.expert_tp, slice_.rank % grid.expert_tp,
                      slice_.rank >= grid.expert_ranks()};
    const int64_t held = model_.mixture.experts / grid.ep;
    const auto add_matrix = [&](int64_t expert, auto matrix) {
      const size_t first = parameters_.size();
      const std::string module = slice_.grouped_experts
                                     ? fmt::format("{}{}", theirs, kExpertsModule)
                                     : fmt::format("{}{}{}.", theirs, kExpertPrefix, expert);
      (this->*matrix)(
          share, module,
          fmt::format("{}experts.{}.", ours, grid.expert_set(slice_.rank) * held + expert),
          model_.mixture.width, model_.linear_bias);
      if (!slice_.grouped_experts) return;
      for (Parameter& added : std::span(parameters_).subspan(first))
        added.tensor.name += std::to_string(expert);
    };
    for (int64_t expert = 0; expert < held; ++expert) {
      add_matrix(expert, &SliceBuilder::add_up);
      if (!slice_.grouped_experts) add_matrix(expert, &SliceBuilder::add_down);
    }
    for (int64_t expert = 0; slice_.grouped_experts && expert < held; ++expert)
      add_matrix(expert, &SliceBuilder::add_down);
  }

  void add_mlp(const std::string& theirs, const std::string& ours, int64_t width, bool bias) {
    add_up(dense_, theirs, ours, width, bias);
    add_down(dense_, theirs, ours, width, bias);
  }

  void add_up(Share share, const std::string& theirs, const std::string& ours, int64_t width,
              bool bias) {
    const int64_t rows = width / share.ranks;
    std::vector<Part> inputs{{ours + "up.", rows}};
    if (is_gated(model_.activation)) inputs.insert(inputs.begin(), {ours + "gate.", rows});
    add_split_by_rows(share, theirs + "linear_fc1.", 1, inputs, bias);
  }

  void add_down(Share share, const std::string& theirs, const std::string& ours, int64_t width,
                bool bias) {
    add_split_by_columns(share, theirs + "linear_fc2.", ours + "down.", width, bias);
  }

  void add_output(const std::string& theirs, const std::string& ours, int64_t inputs) {
    add_split_by_columns(dense_, theirs, ours, inputs, model_.linear_bias);
  }

  ForeignTensor& add(Share share, std::string name, bool vector) {
    return parameters_.emplace_back(Parameter{{std::move(name), vector}, share.duplicate}).tensor;
  }

  void add_replicated(std::string theirs, std::string ours, Shape shape, bool vector = true) {
    add({.duplicate = slice_.rank > 0}, std::move(theirs), vector)
        .stack(std::move(ours), {0, 0, shape});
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
    const int64_t rows = slice_.padded_vocab / dense_.ranks;
    const int64_t first = dense_.rank * rows;
    const int64_t real = std::clamp<int64_t>(model_.vocab_size - first, 0, rows);
    ForeignTensor& tensor = add(dense_, std::string(theirs), false);
    tensor.averaged = {ours, {0, 0, {model_.vocab_size, model_.hidden}}};
    tensor.stack(std::move(ours), {first, 0, {real, model_.hidden}});
    tensor.shape.rows = rows;
  }

  void add_copy_of_words(std::string_view theirs) {
    add_vocabulary(theirs, "embedding.words.weight");
    parameters_.back().duplicate = true;
  }

  /// This rank's even part of a matrix without a bias.
  void add_rows(const std::string& theirs, const std::string& ours, Shape whole) {
    const int64_t rows = whole.rows / dense_.ranks;
    add(dense_, theirs + "weight", false)
        .stack(ours + "weight", {dense_.rank * rows, 0, {rows, whole.cols}});
  }

  /// This rank has `groups` groups, and each is a run of rows from every part in turn.
  void add_split_by_rows(Share share, const std::string& theirs, int64_t groups,
                         const std::vector<Part>& parts, bool has_bias) {
    for (const bool bias : {false, true}) {
      if (bias && !has_bias) return;
      const char* kind = bias ? "bias" : "weight";
      ForeignTensor& tensor = add(share, theirs + kind, bias);
      for (int64_t group = share.rank * groups; group < (share.rank + 1) * groups; ++group) {
        for (const auto& [module, stride] : parts) {
          tensor.stack(module + kind, {group * stride, 0, {stride, bias ? 1 : model_.hidden}});
        }
      }
    }
  }

  void add_split_by_columns(Share share, const std::string& theirs, const std::string& ours,
                            int64_t inputs, bool bias) {
    const int64_t cols = inputs / share.ranks;
    add(share, theirs + "weight", false)
        .stack(ours + "weight", {0, share.rank * cols, {model_.hidden, cols}});
    if (!bias) return;
    add({.duplicate = share.duplicate || share.rank > 0}, theirs + "bias", true)
        .stack(ours + "bias", {0, 0, {model_.hidden}});
  }

  const ModelSpec& model_;
  const ModelSlice& slice_;
  Share dense_;
  std::vector<Parameter> parameters_;
};

}  // namespace

std::vector<Parameter> slice_parameters(const ModelSpec& model, const ModelSlice& slice) {
  return SliceBuilder(model, slice).build();
}

std::vector<Parameter> found_parameters(const ModelSpec& model, const ModelSlice& slice) {
  std::vector<Parameter> parameters = slice_parameters(model, slice);
  for (Parameter& parameter : parameters) parameter.tensor.name = core_name(parameter.tensor.name);
  return parameters;
}

}  // namespace bevatron::megatron

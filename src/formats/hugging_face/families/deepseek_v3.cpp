#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/expert_keys.h"

namespace bevatron::hugging_face {
namespace {

/// transformers gives the norms of the latents this, whatever rms_norm_eps is.
constexpr double kLatentEpsilon = 1e-6;

double plain_score_scale(const ModelSpec& model) {
  return std::pow(static_cast<double>(model.head_size), -0.5);
}

void read_latent_attention(const JsonField& config, ModelSpec& model) {
  const LatentShape latent{
      .query_rank = size(config, "q_lora_rank", config.has("q_lora_rank") ? 0 : 1536),
      .key_value_rank = size(config, "kv_lora_rank", 512),
      .plain_size = size(config, "qk_nope_head_dim", 128),
      .rotary_size = model.head_size,
      .value_size = size(config, "v_head_dim", 128),
      .normed = true,
      .norm_epsilon = kLatentEpsilon};
  if (size(config, "head_dim", latent.rotary_size) != latent.rotary_size) {
    config["head_dim"].refuse("in this architecture it must equal qk_rope_head_dim");
  }
  if (model.kv_groups < model.heads) {
    config["num_key_value_heads"].refuse("latent attention has a key and a value for each head");
  }
  model.latent = latent;
  model.kv_groups = model.heads;
  model.head_size = latent.plain_size + latent.rotary_size;
  model.attention_scale = plain_score_scale(model) * read_score_factor(config);
  model.rotary.interleaved = flag_or_null(config, "rope_interleave", true);
  read_attention_bias(config, model);
}

void write_latent_attention(const ModelSpec& model, OrderedJson& config) {
  const LatentShape latent = model.latent.value_or(LatentShape());
  config.update(
      {{"q_lora_rank", latent.query_rank > 0 ? OrderedJson(latent.query_rank) : OrderedJson()},
       {"kv_lora_rank", latent.key_value_rank},
       {"qk_nope_head_dim", latent.plain_size},
       {"v_head_dim", latent.value_size},
       {"rope_interleave", model.rotary.interleaved}});
  write_attention_bias(model, config);
  if (model.attention_scale) {
    write_score_factor(*model.attention_scale / plain_score_scale(model), model.rotary, config);
  }
}

void expect_latent_norms(const ModelSpec& model) {
  const LatentShape latent = model.latent.value_or(LatentShape());
  need(latent.normed, "--multi-latent-attention without --qk-layernorm");
  const double epsilon = latent.norm_epsilon.value_or(model.norm.epsilon);
  need(epsilon == kLatentEpsilon,
       fmt::format("--latent-norm-epsilon {}, where transformers always takes {}", epsilon,
                   kLatentEpsilon));
}

}  // namespace

Family deepseek_v3() {
  const LlamaDefaults defaults{.layers = 61,
                               .hidden = 7168,
                               .ffn_hidden = 18432,
                               .heads = 128,
                               .head_size = 64,
                               .vocab_size = 129280,
                               .max_positions = 4096,
                               .head_size_key = "qk_rope_head_dim"};
  const ExpertKeys keys{.count_key = "n_routed_experts",
                        .count_alias = "num_local_experts",
                        .count = 256,
                        .chosen = 8,
                        .width = 2048,
                        .normalizes = true,
                        .balancing_coefficient = std::nullopt};
  Family family = mixture_like("deepseek_v3", "DeepseekV3ForCausalLM", defaults, keys,
                               {read_latent_attention, write_latent_attention});
  name_experts(family);
  add_biased_router(family, {.dense_layers = 3, .groups = 8, .chosen_groups = 4, .scale = 2.5});
  for (const Family::Name& name : std::initializer_list<Family::Name>{
           {"attention.query_down", "self_attn.q_a_proj"},
           {"attention.query_norm", "self_attn.q_a_layernorm"},
           {"attention.query_up", "self_attn.q_b_proj"},
           {"attention.key_value_down", "self_attn.kv_a_proj_with_mqa"},
           {"attention.key_value_norm", "self_attn.kv_a_layernorm"},
           {"attention.key_value_up", "self_attn.kv_b_proj"}}) {
    family.name(name);
  }
  family.fit = [fit = family.fit](ModelSpec& model) {
    const bool interleaved = model.rotary.interleaved;  // Either pairing has its key here.
    fit(model);
    model.rotary.interleaved = interleaved;
    expect_latent_norms(model);
  };
  family.suits = [](const ModelSpec& model) { return model.latent.has_value(); };
  return family;
}

}  // namespace bevatron::hugging_face

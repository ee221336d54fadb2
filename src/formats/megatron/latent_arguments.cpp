#include "formats/megatron/latent_arguments.h"

#include <cmath>
#include <utility>

#include "formats/megatron/arguments_reader.h"

namespace bevatron::megatron {
namespace {

/// Megatron's three numbers behind YaRN's amplitude and the scale of the scores.
struct LatentScales {
  double factor = 1;
  double mscale = 1;
  double mscale_all_dim = 0;
};

/// They are not finite if there are none.
LatentScales latent_scales(const ModelSpec& model) {
  constexpr double kAnyFactor = 40;  // Without YaRN it only serves to scale the scores.
  const std::optional<YarnScaling>& yarn = model.rotary.yarn;
  const double factor = yarn ? yarn->factor : model.attention_scale ? kAnyFactor : 1;
  const auto weight_for = [&](double amplitude) {
    if (amplitude == 1) return 0.0;
    // The rounding gives back the number that the amplitude was made from.
    return std::round(1e12 * (amplitude - 1) / (yarn_amplitude(factor) - 1)) / 1e12;
  };
  const double root = std::sqrt(static_cast<double>(model.head_size));
  const double of_scores = model.attention_scale ? std::sqrt(*model.attention_scale * root) : 1;
  return {factor, yarn ? weight_for(yarn->amplitude * of_scores) : 1, weight_for(of_scores)};
}

/// Earlier versions scaled the scores by --mscale, and took the model's positions for YaRN's
/// original ones. They changed shortly before they got --cache-mla-latents.
void expect_current_scaling(const PickleFields& args, bool yarn) {
  const int64_t usual = YarnScaling().original_positions;
  const bool same_either_way = args.get("mscale", 1.0) == args.get("mscale_all_dim", 0.0) &&
                               (!yarn || args.get("max_position_embeddings", usual) == usual);
  if (same_either_way || args.has("cache_mla_latents")) return;
  fail(
      "{} has `multi_latent_attention` with a `rotary_scaling_factor`, whose meaning is not "
      "certain "
      "before Megatron 0.14; load and save it with a newer Megatron first",
      args.origin());
}

}  // namespace

void read_latent(const PickleFields& args, ModelSpec& model) {
  refuse_settings(args, {"mla_down_proj_fusion", "rotary_interleaved", "attention_output_gate"});
  const LatentShape usual;
  const LatentShape shape{
      .query_rank = args.has("q_lora_rank") ? read_size(args, "q_lora_rank") : 0,
      .key_value_rank = read_size(args, "kv_lora_rank", usual.key_value_rank),
      .plain_size = read_size(args, "qk_head_dim", usual.plain_size),
      .rotary_size = read_size(args, "qk_pos_emb_head_dim", usual.rotary_size),
      .value_size = read_size(args, "v_head_dim", usual.value_size),
      .normed = std::exchange(model.qk_norm, false)};
  model.latent = shape;
  model.head_size = shape.plain_size + shape.rotary_size;
  model.kv_groups = model.heads;
  model.qkv_bias = false;

  const auto type = args.get<std::string>("rope_type", "yarn");
  if (type != "yarn" && type != "rope")
    fail("{} has rope_type {}, which is not supported", args.origin(), type);
  // It turns its channels whatever the model's other positions are.
  if (model.positions == PositionKind::none) model.positions = PositionKind::rotary;
  model.rotary = {.base = args.get("rotary_base", model.rotary.base)};
  model.rotary.interleaved = true;
  if (type == "rope") model.rotary.percent = args.get("rotary_percent", 1.0);
  const double factor = args.get("rotary_scaling_factor", 1.0);
  if (factor > 1) expect_current_scaling(args, type == "yarn");
  const double of_scores = yarn_amplitude(factor, args.get("mscale_all_dim", 0.0));
  if (of_scores != 1)
    model.attention_scale = of_scores * of_scores / std::sqrt(static_cast<double>(model.head_size));
  if (type != "yarn" || factor == 1) return;
  const YarnScaling fixed;
  model.rotary.yarn = {.factor = factor,
                       .original_positions = read_size(args, "original_max_position_embeddings",
                                                       fixed.original_positions),
                       .beta_fast = args.get("beta_fast", fixed.beta_fast),
                       .beta_slow = args.get("beta_slow", fixed.beta_slow),
                       .amplitude = yarn_amplitude(factor, args.get("mscale", 1.0)) / of_scores};
}

std::vector<std::string> unwritable_latent(const ModelSpec& model) {
  if (!model.latent) return {};
  const RotaryConfig& rotary = model.rotary;
  std::vector<std::string> faults;
  if (model.positions == PositionKind::none || !rotary.interleaved ||
      !model.layers_without_rotary.empty()) {
    faults.emplace_back("latent attention that does not turn neighbouring channels in every layer");
  }
  if (rotary.llama3 || rotary.interpolation != 1)
    faults.emplace_back("latent attention with another rotary scaling than YaRN");
  if (rotary.yarn && rotary.percent != 1)
    faults.emplace_back("latent attention with YaRN on only some of its rotary channels");
  if (const auto& yarn = rotary.yarn;
      yarn && *yarn != YarnScaling{.factor = yarn->factor, .amplitude = yarn->amplitude}) {
    faults.emplace_back(
        "latent attention whose YaRN does not have 4096 original positions, betas of 32 and 1, and "
        "whole pairs");
  }
  if (const LatentScales scales = latent_scales(model);
      !std::isfinite(scales.mscale + scales.mscale_all_dim)) {
    faults.emplace_back("latent attention with a scale that its YaRN factor cannot give");
  }
  if (model.qkv_bias) faults.emplace_back("biases on the projections of latent attention");
  return faults;
}

ModelSpec without_latent(ModelSpec model) {
  const std::optional<LatentShape> shape = std::exchange(model.latent, {});
  if (!shape) return model;
  model.qk_norm = shape->normed;
  model.rotary.interleaved = false;
  model.rotary.yarn.reset();
  model.attention_scale.reset();
  model.head_size = shape->value_size;  // Megatron's kv_channels sizes attention's output.
  return model;
}

Pickled::Entries latent_arguments(const ModelSpec& model) {
  const LatentShape& shape = model.latent.value();
  const LatentScales scales = latent_scales(model);
  return {{"multi_latent_attention", true},
          {"q_lora_rank", shape.query_rank > 0 ? Pickled(shape.query_rank) : Pickled()},
          {"kv_lora_rank", shape.key_value_rank},
          {"qk_head_dim", shape.plain_size},
          {"qk_pos_emb_head_dim", shape.rotary_size},
          {"v_head_dim", shape.value_size},
          {"cache_mla_latents", false},
          {"rope_type", model.rotary.yarn ? "yarn" : "rope"},
          {"rotary_scaling_factor", scales.factor},
          {"mscale", scales.mscale},
          {"mscale_all_dim", scales.mscale_all_dim}};
}

void add_latent_flags(CommandLine& line, const ModelSpec& model) {
  const LatentShape& shape = model.latent.value();
  const LatentScales scales = latent_scales(model);
  line.toggle("--multi-latent-attention");
  if (shape.query_rank > 0) line.add("--q-lora-rank", shape.query_rank);
  line.add("--kv-lora-rank", shape.key_value_rank);
  line.add("--qk-head-dim", shape.plain_size);
  line.add("--qk-pos-emb-head-dim", shape.rotary_size);
  line.add("--v-head-dim", shape.value_size);
  line.add("--rope-type", model.rotary.yarn ? "yarn" : "rope");
  line.toggle("--no-rope-fusion");
  line.add("--rotary-scaling-factor", scales.factor);
  line.add("--mscale", scales.mscale);
  line.add("--mscale-all-dim", scales.mscale_all_dim);
}

}  // namespace bevatron::megatron

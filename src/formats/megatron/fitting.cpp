#include "formats/megatron/fitting.h"

#include <fmt/ranges.h>
#include <cmath>

#include "base/numbers.h"
#include "checkpoint/settings.h"
#include "formats/foreign/differences.h"
#include "formats/megatron/expert_arguments.h"
#include "formats/megatron/latent_arguments.h"
#include "formats/megatron/vision.h"
#include "formats/unfit_format.h"
#include "models/options.h"
#include "models/vision/presets.h"

namespace bevatron::megatron {
namespace {

void expect_divides(const char* flag, int64_t ranks, int64_t size, const char* what) {
  if (ranks >= 1 && size % ranks == 0) return;
  fail<UsageError>("{} {} does not divide the model's {} {}; choose a size that does", flag, ranks,
                   size, what);
}

void check_layout(const ModelSpec& model, const ConvertOptions& options, LayerKind layer_kind) {
  const auto check = [&](int64_t size, const char* what) {
    expect_divides("--tensor-model-parallel-size", options.tp, size, what);
  };
  check(model.kv_groups, "key-value heads");
  if (model.expert_layers.size() < model.layers) check(model.ffn_hidden, "MLP channels");
  check(model.mixture.shared_width, "channels of the shared expert");
  if (model.look_ahead.depths > 0) check(model.hidden, "hidden channels");
  if (model.latent && layer_kind == LayerKind::local) {
    check(model.latent->query_rank, "latent channels of the queries");
    check(model.latent->key_value_rank + model.latent->rotary_size,
          "latent and rotary channels of the keys");
  }
  expect_divides("--pipeline-model-parallel-size", options.pp, model.layers, "layers");
  if (model.retro && options.pp > 1) {
    fail<UsageError>("Megatron's Retro has no pipeline; remove --pipeline-model-parallel-size {}",
                     options.pp);
  }
}

StageGrid choose_grid(const ModelSpec& model, const ConvertOptions& options) {
  constexpr const char* kSharers = "--expert-tensor-parallel-size";
  if (!model.has_experts()) {
    if (options.ep == 1) return {options.tp, 1, options.tp};
    fail<UsageError>("--expert-model-parallel-size {}: the model has no experts; remove the flag",
                     options.ep);
  }
  const StageGrid grid{options.tp, options.ep,
                       options.expert_tp.value_or(model.linear_bias ? 1 : options.tp)};
  expect_divides("--expert-model-parallel-size", grid.ep, model.mixture.experts, "experts");
  expect_divides(kSharers, grid.expert_tp, model.mixture.width, "channels of an expert");
  if (model.linear_bias && grid.expert_tp > 1) {
    fail<UsageError>("{} {}: Megatron cannot split experts that have biases; give 1", kSharers,
                     grid.expert_tp);
  }
  if (grid.tp % grid.expert_tp != 0) {
    fail<UsageError>(
        "{} {} must divide --tensor-model-parallel-size {}, or several ranks would have one file",
        kSharers, grid.expert_tp, grid.tp);
  }
  return grid;
}

LayerKind choose_layer_kind(const CheckpointInfo& info, std::optional<bool> local) {
  if (info.model.retro && local == false) {
    fail<UsageError>(
        "--transformer-impl transformer_engine: Retro is written as Megatron's legacy model, whose "
        "layers are local; remove the flag");
  }
  if (info.model.vision && local == true) {
    fail<UsageError>(
        "--transformer-impl local: an image model is written only for Transformer Engine's layers; "
        "remove the flag");
  }
  // The legacy model's names are made from Transformer Engine's.
  if (info.model.retro || info.model.vision) return LayerKind::transformer_engine;
  const bool ran_local = info.training && info.training->local_layers.value_or(false);
  return local.value_or(ran_local) ? LayerKind::local : LayerKind::transformer_engine;
}

void fit_optimizer(std::optional<OptimizerProgress>& progress, const ModelSpec& model) {
  if (model.vision || model.retro) progress.reset();  // These exports are of weights alone.
  if (!progress) return;
  const auto need = [](bool holds, std::string_view otherwise) {
    if (holds) return;
    fail<UsageError>(
        "--to megatron: Megatron could not continue this run, because {}; add --no-save-optim to "
        "write it without the optimizer's state",
        otherwise);
  };
  need(!progress->rule_name, "only Adam's state is written for it");
  need(progress->adam.has_value(), "the checkpoint does not record Adam's betas and epsilon");
  need(!model.decays_qk_norm, "the groups of --apply-wd-to-qk-layernorm are not written for it");
  need(!progress->schedule.vocabulary_max_lr, "the rates of --decoupled-lr are not written for it");
  need(!progress->schedule.decay_tokens && !progress->schedule.warmup_tokens,
       "its schedule counts tokens");
}

/// Biases that the source lacks are written as zeros.
void fit_biases(ModelSpec& model, const Log& log) {
  if (model.activation == Activation::gelu_tanh && !model.linear_bias && !model.retro) {
    log.info("Adding biases of zero, without which Megatron Core has no tanh form of GELU.");
    model.linear_bias = true;
  }
  // Megatron cannot leave only this one out.
  if (!model.latent) model.qkv_bias |= model.linear_bias;
}

/// Megatron's turns whole heads by halves, in a model of text, and never damps them.
bool has_megatrons_yarn(const ModelSpec& model) {
  const double mscale = yarn_mscale(model.rotary.yarn.value());
  return model.rotary.percent == 1 && !model.rotary.interleaved && !model.vision &&
         std::isfinite(mscale) && mscale >= 0;
}

/// The model without the options that have functions of their own to check and write them.
ModelSpec plain_part(const ModelSpec& model) {
  ModelSpec plain = without_latent(model);
  plain.expert_layers = {};
  plain.gate_limits = {};
  plain.look_ahead = {};
  return plain;
}

void find_newer_differences(ModelSpec& model, Differences& differences) {
  if (model.has_experts() && model.activation == Activation::gelu_tanh) {
    differences.emplace_back(
        "the model has the tanh form of GELU, but Megatron's experts have only the exact one");
    model.activation = Activation::gelu_erf;
  }
  if (!model.latent || !model.latent->normed) return;
  if (const double own = model.latent->norm_epsilon.value_or(model.norm.epsilon);
      own != model.norm.epsilon) {
    differences.push_back(
        fmt::format("the model has --latent-norm-epsilon {}, but Megatron gives all norms its {}",
                    own, model.norm.epsilon));
  }
  if (model.latent->query_rank == 0) {
    differences.emplace_back(
        "the model has --qk-layernorm without --q-lora-rank, for which Megatron 0.20, unlike 0.16, "
        "adds a norm before the queries");
  }
}

/// Refuses the options that Megatron lacks, unless the model computes the same without them.
void fit_options(CheckpointInfo& info, Differences& differences, const Log& log) {
  ModelSpec& model = info.model;
  if (const auto dynamic = std::exchange(model.rotary.dynamic, {})) {
    model.max_positions = std::min(model.max_positions, dynamic->original_positions);
    log.warn(
        "Megatron has no dynamic rotary scaling, so the export takes only the {} positions that "
        "need none",
        model.max_positions);
  }
  if (std::exchange(model.untrained_id, {}))
    log.info("Megatron will also train the embedding of the padding id.");
  if (model.output_bias != OutputBias::as_mlp) {
    log.info("Adding biases of zero, since Megatron has one choice for attention and the MLP.");
    model.linear_bias = true;
    model.output_bias = OutputBias::as_mlp;
  }
  if (model.has_experts() && model.linear_bias && !std::exchange(model.mixture.router_bias, true))
    log.info("Adding a bias of zero to the routers, since Megatron has one choice for all layers.");

  std::vector<std::string> lacking = unwritable_mixture(model);
  std::ranges::move(unwritable_latent(model), std::back_inserter(lacking));
  if (model.activation == Activation::swiglu && model.gate_limits.clamp > 0 &&
      (!model.has_experts() || model.gate_limits.offset != 0)) {
    lacking.emplace_back("a clamped SwiGLU that has an offset or no experts");
  }
  const bool quick_geglu = model.activation == Activation::quick_geglu && !model.retro;
  if (model.activation > Activation::swiglu && !quick_geglu) {
    lacking.push_back(fmt::format("the activation {}", setting_name(model.activation)));
  }
  for (const SetOption& set : set_options(plain_part(model))) {
    if (set.option.megatron_arg != nullptr) continue;
    if (set.value == "yarn" && has_megatrons_yarn(model)) continue;
    if (!set.option.only_in_training) {
      lacking.push_back(set.text());
    } else if (info.training && info.training->optimizer) {
      differences.push_back(fmt::format("the model has {}, which Megatron lacks", set.text()));
    }
  }
  if (lacking.empty()) return;
  fail<UnfitFormat>("--to megatron: the model has {}, which cannot be written for Megatron",
                    fmt::join(lacking, ", "));
}

void check_llama3_scaling(const Llama3Scaling& scaling) {
  if (scaling != Llama3Scaling{.factor = scaling.factor}) {
    fail<UnfitFormat>(
        "--to megatron: Megatron's LLaMA 3 rotary scaling always has frequency factors 1 and 4 and "
        "8192 original positions, but this model has {}, {} and {}",
        scaling.low_freq_factor, scaling.high_freq_factor, scaling.original_positions);
  }
}

/// Settings for which Megatron has flags that its scripts do not pass on to the model.
void find_rotary_differences(const ModelSpec& model, Differences& differences) {
  if (model.positions != PositionKind::rotary) return;
  const RotaryConfig& rotary = model.rotary;
  if (model.retro) {
    if (rotary.base == RotaryConfig().base && !rotary.interleaved && !rotary.llama3) return;
    differences.push_back(fmt::format(
        "Megatron's legacy model always has the rotary base {}, without interleaving or LLaMA 3's "
        "scaling",
        RotaryConfig().base));
    return;
  }
  if (rotary.llama3 && rotary.llama3->factor != Llama3Scaling().factor) {
    differences.push_back(fmt::format(
        "the model has --rope-scaling-factor {}, but Megatron's pretrain_gpt.py ignores that flag "
        "and uses {}; GPTModel needs it as rope_scaling_factor",
        rotary.llama3->factor, Llama3Scaling().factor));
  }
  if (rotary.interpolation != 1) {
    differences.push_back(fmt::format(
        "the model has --rotary-seq-len-interpolation-factor {}, but before 0.19 Megatron's "
        "pretrain_gpt.py ignores that flag; GPTModel needs it as seq_len_interpolation_factor",
        rotary.interpolation));
  }
}

/// Megatron's towers are fixed in its examples/multimodal/config.py. It refuses one of other
/// widths, but would load one that differs only otherwise.
void fit_standard_tower(CheckpointInfo& info, Differences& differences, const Log& log) {
  TowerConfig& tower = info.model.vision.value().tower;
  const TowerConfig standard = standard_tower(tower.kind);
  if (tower.hidden != standard.hidden || tower.ffn_hidden != standard.ffn_hidden) {
    log.warn(
        "Megatron's {} has {} layers of width {} and this one {} of {}, so Megatron loads it only "
        "once its examples/multimodal/config.py says so",
        name_of(tower.kind), standard.layers, standard.hidden, tower.layers, tower.hidden);
    return;
  }
  tower.layers = std::max(tower.layers, standard.layers);
  const auto compare = [&](const char* what, auto ours, auto theirs) {
    if (ours == theirs) return;
    differences.push_back(fmt::format(
        "the tower's {} is {}, but Megatron's examples/multimodal/config.py makes it {}", what,
        ours, theirs));
  };
  compare("layer count", tower.layers, standard.layers);
  compare("head size", tower.head_size, standard.head_size);
  compare("norm epsilon", tower.norm.epsilon,
          tower.kind == TowerKind::clip ? info.model.norm.epsilon : standard.norm.epsilon);
  const ImageFormat usual = standard_image_format(*info.model.vision);
  const ImageFormat format = info.image_format.value_or(usual);
  if (format.tiling.center_crop || format.mean != usual.mean ||
      format.deviation != usual.deviation) {
    differences.emplace_back(
        "Megatron does not crop and normalise images as this model was trained; the export's "
        "image_format.json says how");
  }
}

/// Megatron's optimizer for 16-bit weights has another state than the one for fp32, and loads only
/// its own.
DType default_dtype(const CheckpointInfo& info, DType stored) {
  if (!info.training || !info.training->optimizer)
    return stored == DType::f64 ? DType::f32 : stored;
  const bool scaled = info.training->optimizer->loss_scale.has_value();
  return info.training->precision.value_or(scaled ? DType::f16 : DType::f32);
}

}  // namespace

ExportLayout fit_export(CheckpointInfo& info, DType stored, const ConvertOptions& options,
                        const Log& log) {
  ModelSpec& model = info.model;
  const LayerKind layer_kind = choose_layer_kind(info, options.local_layers);
  check_layout(model, options, layer_kind);
  const bool grouped = options.grouped_experts && model.has_experts();
  if (grouped && layer_kind == LayerKind::local) {
    fail<UsageError>(
        "--moe-grouped-gemm is written only for Transformer Engine's layers; add "
        "--transformer-impl transformer_engine, or remove the flag");
  }
  if (info.training) fit_optimizer(info.training->optimizer, model);
  if (model.rotary.llama3 && model.rotary.llama3->factor == 1) model.rotary.llama3.reset();
  if (model.rotary.llama3) check_llama3_scaling(*model.rotary.llama3);
  Differences differences;
  find_rotary_differences(model, differences);
  find_newer_differences(model, differences);
  fit_options(info, differences, log);
  if (model.vision) {
    fit_vision(*model.vision, options.tp);
    fit_standard_tower(info, differences, log);
  }
  settle_differences(differences, options, log);
  fit_biases(model, log);
  model.vocab_multiple = options.vocab_multiple.value_or(model.vocab_multiple);
  return {choose_grid(model, options),
          options.pp,
          round_up(model.vocab_size, model.vocab_multiple * options.tp),
          options.dtype.value_or(default_dtype(info, stored)),
          layer_kind,
          grouped};
}

}  // namespace bevatron::megatron

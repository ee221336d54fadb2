#include "formats/megatron/arguments_reader.h"

#include <algorithm>
#include <array>

#include "checkpoint/folders.h"
#include "checkpoint/settings.h"
#include "formats/hugging_face/config.h"
#include "formats/image_format_copy.h"
#include "formats/megatron/expert_arguments.h"
#include "formats/megatron/latent_arguments.h"
#include "formats/megatron/look_ahead_arguments.h"
#include "formats/megatron/retro.h"
#include "formats/megatron/tensors.h"
#include "formats/megatron/vision.h"
#include "formats/megatron/vocabulary_reader.h"
#include "formats/template_copy.h"
#include "models/options.h"

namespace bevatron::megatron {
namespace {

/// Options that change what a model computes but add no tensor by which they would be noticed.
void refuse_unsupported(const PickleFields& args) {
  refuse_settings(args, {"apply_residual_connection_post_layernorm", "use_alibi_mask", "alibi",
                         "hybrid_layer_pattern", "use_mup", "glu_activation", "softmax_scale",
                         "hybrid_override_pattern", "encoder_pipeline_model_parallel_size",
                         "experimental_attention_variant"});
}

PositionKind read_positions(const PickleFields& args, bool has_table) {
  const auto type = args.get<std::string>("position_embedding_type", "");
  if (type == "rope" || type == "yarn" || args.get("use_rotary_position_embeddings", false) ||
      args.get("use_llama2_rotary_position_embeddings", false)) {
    return PositionKind::rotary;
  }
  if (type == "none") return PositionKind::none;
  if (type.empty()) return has_table ? PositionKind::learned : PositionKind::rotary;
  if (type != "learned_absolute") {
    fail("{} has position_embedding_type {}, which is not supported", args.origin(), type);
  }
  return PositionKind::learned;
}

YarnScaling read_yarn(const PickleFields& args) {
  const double factor = args.get("rotary_scaling_factor", 1.0);
  return {factor,
          read_size(args, "yarn_original_max_position_embeddings", 4096),
          args.get("yarn_beta_fast", 32.0),
          args.get("yarn_beta_slow", 1.0),
          args.get("yarn_correction_range_round_to_int", true),
          yarn_amplitude(factor, args.get("mscale", 1.0)) /
              yarn_amplitude(factor, args.get("mscale_all_dim", 0.0))};
}

void read_rotary(const PickleFields& args, RotaryConfig& rotary) {
  rotary.base = args.get("rotary_base", args.get("rope_theta", rotary.base));
  if (args.get<std::string>("position_embedding_type", "") == "yarn") {
    rotary = {.base = rotary.base, .yarn = read_yarn(args)};  // It ignores the settings below.
    return;
  }
  rotary.percent = args.get("rotary_percent", 1.0);
  rotary.interleaved = args.get("rotary_interleaved", false);
  rotary.interpolation = args.get("rotary_seq_len_interpolation_factor", rotary.interpolation);
  if (args.get("use_rope_scaling", false)) {
    rotary.llama3 = Llama3Scaling{.factor = args.get("rope_scaling_factor", 8.0)};
  }
}

/// Only legacy models read --openai-gelu. Our exports mean it, too.
bool ignores_openai_gelu(const PickleFields& args) {
  return args.get("openai_gelu", false) && !is_legacy(args) && !is_our_export(args);
}

Activation read_activation(const PickleFields& args, bool gated, bool linear_bias) {
  if (args.get("quick_geglu", false)) return Activation::quick_geglu;
  if (args.get("swiglu", gated)) return Activation::swiglu;
  if (args.get("squared_relu", false)) return Activation::squared_relu;
  // The fused bias-and-GELU kernel is the tanh form, and so is Transformer Engine's.
  const bool tanh = (args.get("bias_gelu_fusion", true) && linear_bias) ||
                    args.get("use_te_activation_func", false) ||
                    (args.get("openai_gelu", false) && !ignores_openai_gelu(args));
  return tanh ? Activation::gelu_tanh : Activation::gelu_erf;
}

/// The settings that neither `args` nor the tensors show. Converters record few.
std::vector<Doubt> unrecorded_settings(const PickleFields& args, const ModelSpec& model) {
  // No converter makes Retro models, so theirs are the args of a run.
  const bool of_run = model.retro || args.has("micro_batch_size");
  // The base was always 10000 in the versions that have no such flag.
  const bool fixed_base = of_run && !args.has("ckpt_format");
  std::vector<Doubt> doubts;
  if (!args.has("norm_epsilon") && !args.has("layernorm_epsilon") && !model.retro) {
    doubts.push_back(Doubt::norm_epsilon);
  }
  if (model.positions == PositionKind::rotary && !args.has("rotary_base") &&
      !args.has("rope_theta") && !fixed_base) {
    doubts.push_back(Doubt::rotary_base);
  }
  if (model.positions != PositionKind::learned && !args.has("max_position_embeddings")) {
    doubts.push_back(Doubt::max_positions);
  }
  return doubts;
}

/// Pai-Megatron-Patch and Megatron-DeepSpeed have models of their own. So has any fork with rotary
/// flags from before the choice between legacy and core models, when Megatron had none.
bool may_be_megatrons_legacy_model(const PickleFields& args) {
  return is_legacy(args) && (args.has("use_legacy_models") || args.has("use_mcore_models")) &&
         !args.has("patch_tokenizer_type") && !args.has("deepspeed");
}

void add_idle_rotary_settings(const PickleFields& args, CheckpointInfo& info) {
  const RotaryConfig& rotary = info.model.rotary;
  const bool scales = args.get("use_rope_scaling", false);
  if (may_be_megatrons_legacy_model(args)) {
    if (args.has("rotary_base") && rotary.base != RotaryConfig().base) {
      info.doubts.push_back(Doubt::legacy_rotary_base);
    }
    if (scales) info.doubts.push_back(Doubt::legacy_rope_scaling);
  } else if (scales && rotary.llama3->factor != Llama3Scaling().factor) {
    info.doubts.push_back(Doubt::rope_factor);
  }
  // That flag came with 0.19, whose pretrain_gpt.py passes the factor on.
  const bool interpolates =
      is_legacy(args) || (args.has("freeze_all_layers") && !info.model.vision);
  if (args.get("rotary_seq_len_interpolation_factor", 1.0) != 1 && !interpolates) {
    info.doubts.push_back(Doubt::rope_interpolation);
  }
}

/// The settings that `args` record, although they may have had no effect on the run.
void add_idle_settings(const PickleFields& args, bool trained, CheckpointInfo& info) {
  const ModelSpec& model = info.model;
  if (trained && model.positions == PositionKind::rotary && !model.rotary.yarn && !model.latent)
    add_idle_rotary_settings(args, info);
  if (model.activation == Activation::gelu_erf && ignores_openai_gelu(args)) {
    info.doubts.push_back(Doubt::idle_openai_gelu);
  }
}

LayerSet read_layers(const PickleFields& args, const ModelOption& option, int64_t layers) {
  const auto digits = args.value().find(option.megatron_arg)->integers();
  if (!digits) return option.layers.of_period(layers, read_size(args, option.megatron_arg));
  if (std::ssize(*digits) == layers) return option.layers.of_digits(*digits);
  fail("{}: `{}` lists {} layers, but the model has {}", args.origin(), option.megatron_arg,
       digits->size(), layers);
}

void read_options(const PickleFields& args, ModelSpec& model) {
  visit_model_options([&]<class Field>(const ModelOption& option, Field ModelSpec::* member) {
    if (option.megatron_arg == nullptr || !args.has(option.megatron_arg)) return;
    if constexpr (std::is_same_v<Field, bool>) {
      model.*member = args.get<bool>(option.megatron_arg);
    } else if constexpr (std::is_enum_v<Field>) {
      const auto name = args.get<std::string>(option.megatron_arg);
      const auto choice = find_choice(option, name);
      if (!choice)
        fail("{} has {} {}, which is not supported", args.origin(), option.megatron_arg, name);
      model.*member = static_cast<Field>(*choice);
    } else if constexpr (std::is_same_v<Field, LayerSet>) {
      model.*member = read_layers(args, option, model.layers);
    } else {
      model.*member = args.get<typename Field::value_type>(option.megatron_arg);
    }
  });
}

GateLimits read_gate_limits(const PickleFields& args, Activation activation) {
  if (!is_gated(activation)) return {};
  const GateLimits limits{args.get("activation_func_clamp_value", 0.0),
                          args.get("glu_linear_offset", 0.0)};
  // Only the versions that have --mtp-hsm are known to clamp in that kernel.
  const bool in_doubt = limits.offset != 0 || (limits.clamp > 0 && !args.has("mtp_hsm"));
  if (in_doubt && activation == Activation::swiglu && args.get("bias_swiglu_fusion", true)) {
    fail(
        "{} was trained with `{}` and fused SwiGLU, which may have ignored it; that is not "
        "supported",
        args.origin(), limits.offset != 0 ? "glu_linear_offset" : "activation_func_clamp_value");
  }
  return limits;
}

void read_heads(const PickleFields& args, const TensorEvidence& tensors, ModelSpec& model) {
  const int64_t tp = tensors.grid.tp;
  const int64_t query_rows = tensors.shape("self_attention.linear_proj.weight").cols * tp;
  const int64_t gate_rows = args.get("attention_output_gate", false) ? query_rows : 0;
  const int64_t kv_rows =
      tensors.shape("self_attention.linear_qkv.weight").rows * tp - query_rows - gate_rows;
  model.head_size = query_rows / model.heads;
  model.kv_groups = kv_rows / std::max<int64_t>(1, 2 * model.head_size);
}

ModelSpec read_model(const PickleFields& args, const TensorEvidence& tensors, ModelSpec model) {
  const auto has = [&](std::string_view name) { return tensors.find(name).has_value(); };
  const int64_t tp = tensors.grid.tp;
  const bool latent = args.get("multi_latent_attention", false);

  model.layers = read_size(args, args.has("num_layers") ? "num_layers" : "encoder_num_layers");
  if (model.layers > kMaxStoredLayers)
    fail("{}: `num_layers` cannot be {}", args.origin(), model.layers);
  model.hidden = read_size(args, "hidden_size");
  model.heads = read_size(args, "num_attention_heads");
  read_mixture(args, tensors, model);
  const bool all_experts = model.expert_layers.size() == model.layers;
  const std::string mlp = all_experts ? fmt::format("{}0.", kExpertPrefix) : "mlp.";
  const int64_t channels = tensors.shape(mlp + "linear_fc2.weight").cols;
  model.ffn_hidden =
      all_experts ? read_size(args, "ffn_hidden_size", model.mixture.width) : channels * tp;
  if (!latent) read_heads(args, tensors, model);
  model.vocab_size = tensors.first().at(kEmbeddingName).shape().rows * tp;
  model.vocab_multiple = read_size(args, "make_vocab_size_divisible_by", 128);

  const auto table = tensors.first().matrices.find("embedding.position_embeddings.weight");
  const bool has_table = table != tensors.first().matrices.end();
  model.positions = read_positions(args, has_table);
  model.max_positions = has_table ? table->second.shape().rows
                                  : read_size(args, "max_position_embeddings", model.max_positions);
  if (model.positions == PositionKind::rotary) read_rotary(args, model.rotary);
  const auto window = args.get("window_size", std::vector<int64_t>());
  if (!window.empty() && window[0] >= 0 && window[0] < 1 << 28) {
    model.attention_window = window[0] + 1;  // Megatron counts the earlier tokens only.
  }

  const auto norm = args.get<std::string>(
      "normalization", has("self_attention.linear_qkv.layer_norm_bias") ? "LayerNorm" : "RMSNorm");
  model.norm = {norm == "RMSNorm" || norm == "rmsnorm" ? NormKind::rms : NormKind::layer,
                args.get("norm_epsilon", args.get("layernorm_epsilon", model.norm.epsilon)),
                args.get("apply_layernorm_1p", args.get("layernorm_zero_centered_gamma", false))};
  model.linear_bias = args.get("add_bias_linear", has(mlp + "linear_fc2.bias"));
  model.qkv_bias =
      model.linear_bias || args.get("add_qkv_bias", has("self_attention.linear_qkv.bias"));
  const bool gated = tensors.shape(mlp + "linear_fc1.weight").rows == 2 * channels;
  model.activation = read_activation(args, gated, model.linear_bias);
  if (args.has("language_model_type")) {  // It overrides the flags, and `args` do not show that.
    const auto type = args.get<std::string>("language_model_type");
    if (type.starts_with("nemotron") || type.starts_with("hf://")) {
      fail("{} has language_model_type {}, which is not supported", args.origin(), type);
    }
    model.linear_bias = has(mlp + "linear_fc2.bias");
    model.qkv_bias = has("self_attention.linear_qkv.bias");
    model.activation = Activation::swiglu;
    model.norm.zero_centered = false;
  }
  model.tied_output = !args.get("untie_embeddings_and_output_weights",
                                tensors.runs.back()->matrices.contains(kOutputName));
  model.hidden_dropout = args.get("hidden_dropout", model.hidden_dropout);
  model.attention_dropout = args.get("attention_dropout", model.attention_dropout);
  model.init_std = args.get("init_method_std", model.init_std);
  model.gate_limits = read_gate_limits(args, model.activation);
  read_options(args, model);
  if (latent) read_latent(args, model);
  model.look_ahead = read_look_ahead(args);
  model.vision = read_vision(args, tensors.first(), tp, model);
  model.retro = read_retro(args, tensors.first(), model.layers);
  simplify_options(model);
  return model;
}

/// Converters such as Pai's copy the model's config.json, which has what their `args` lack.
void read_model_or_config(const PickleFields& args, const TensorEvidence& tensors, const Path& top,
                          CheckpointInfo& info) {
  const ModelSpec guesses{.max_positions = read_size(args, "seq_length", 2048),
                          .hidden_dropout = 0,
                          .attention_dropout = 0};
  info.model = read_model(args, tensors, guesses);
  info.doubts = unrecorded_settings(args, info.model);
  const Path config = top / hugging_face::kConfigName;
  const bool sparse = !info.doubts.empty() || !args.has("max_position_embeddings");
  if (!sparse || !is_present(config)) return;
  info.model = read_model(args, tensors, hugging_face::read_config(config).model);
  info.doubts.clear();
}

TrainingState read_training(const PickleFields& root) {
  const PickleFields args = root["args"];
  const auto count = [](const PickleFields& fields, const char* key, int64_t fallback) {
    const int64_t value = fields.get(key, fallback);
    if (value < 0 || value > kMaxElements)
      fail("{}: `{}` cannot be {}", fields.origin(), key, value);
    return value;
  };
  TrainingState state{
      .seed = static_cast<uint64_t>(args.get<int64_t>("seed", 1234)),
      .seq_length = count(args, "decoder_seq_length", count(args, "seq_length", 0))};
  const int64_t samples = count(args, "consumed_train_samples", 0);
  state.progress = {count(root, "iteration", 0), samples,
                    count(args, "consumed_train_tokens",
                          element_count(std::array{samples, state.seq_length}).value_or(0)),
                    count(args, "consumed_valid_samples", 0)};
  const std::array length{count(args, "train_iters", 0), count(args, "global_batch_size", 0)};
  const int64_t planned = count(args, "train_samples", element_count(length).value_or(0));
  if (planned > 0) state.planned_samples = planned;
  if (args.get("bf16", false)) state.precision = DType::bf16;
  if (args.get("fp16", false)) state.precision = DType::f16;
  const bool core = args.get("use_mcore_models", args.has("ckpt_format"));
  if (args.get<std::string>("transformer_impl", "") == "local" &&
      !args.get("use_legacy_models", !core)) {
    state.local_layers = true;
  }
  if (args.has("dataloader_type")) {
    state.order = {args.get<std::string>("dataloader_type") == "cyclic",
                   args.get("data_sharding", true), read_size(args, "micro_batch_size", 1),
                   static_cast<int>(read_size(args, "data_parallel_size", 1))};
  }
  return state;
}

}  // namespace

std::optional<Shape> TensorEvidence::find(std::string_view name) const {
  for (const FoundTensors* run : runs) {
    for (const auto& [key, matrix] : run->matrices) {
      const auto within = split_layer_name(key, kLayerPrefix);
      if (within && within->rest == name) return matrix.shape();
    }
  }
  return std::nullopt;
}

Shape TensorEvidence::shape(std::string_view name) const {
  const std::optional<Shape> found = find(name);
  return found ? *found : first().at(fmt::format("{}0.{}", kLayerPrefix, name)).shape();
}

void refuse_settings(const PickleFields& args, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const PickleValue* value = args.value().find(key);
    if (value == nullptr) continue;
    const bool whole =
        value->kind == PickleValue::Kind::boolean || value->kind == PickleValue::Kind::integer;
    if (whole && value->integer == 0) continue;
    fail("{} was trained with `{}`, which is not supported", args.origin(), key);
  }
}

int64_t read_size(const PickleFields& args, std::string_view key, std::optional<int64_t> fallback) {
  const auto value = fallback ? args.get(key, *fallback) : args.get<int64_t>(key);
  if (value < 1 || value > 1 << 28) fail("{}: `{}` cannot be {}", args.origin(), key, value);
  return value;
}

bool is_our_export(const PickleFields& args) { return args.has("true_vocab_size"); }

bool is_legacy(const PickleFields& args) {
  // The versions that dropped this flag, and those models, all have --ckpt-format.
  return args.get("use_legacy_models",
                  !args.has("ckpt_format") && !args.get("use_mcore_models", false));
}

CheckpointInfo read_info(const PickleFields& root, const TensorEvidence& tensors,
                         const Path& folder, const Log& log) {
  const double version = root.get("checkpoint_version", 0.0);
  if (version < 2) {
    fail(
        "{} has checkpoint_version {}, but only 2 and later are supported; load and save it with "
        "a newer Megatron first",
        root.origin(), version);
  }
  const PickleFields args = root["args"];
  refuse_unsupported(args);

  const Path resolved = resolve_folder(folder);
  const bool release = resolved.filename() == kReleaseName;
  const bool nested = release || resolved.filename().string().starts_with("iter_");
  const Path top = nested ? resolved.parent_path() : resolved;
  CheckpointInfo info{CheckpointFormat::megatron, folder};
  const PickleValue* iteration = root.value().find("iteration");
  if (!release && iteration != nullptr && iteration->text != kReleaseName) {
    info.training = read_training(root);
  }
  // By Megatron, which is not so for what a converter wrote.
  const bool trained = args.get<int64_t>("consumed_train_samples", 0) > 0 && !is_our_export(args);

  read_model_or_config(args, tensors, top, info);
  check_model_sizes(info.model, root.origin());
  add_idle_settings(args, trained, info);
  read_vocabulary(args, top, trained, info, log);
  info.chat_template = find_template_copy(top);
  if (info.model.retro) add_retro_doubts(args, info.doubts);
  if (info.model.vision) {
    add_vision_doubts(args, *info.model.vision, info.doubts);
    info.image_format = find_image_format_copy(top);
    if (!info.image_format) info.image_format = read_image_format(args, *info.model.vision);
  }
  return info;
}

}  // namespace bevatron::megatron

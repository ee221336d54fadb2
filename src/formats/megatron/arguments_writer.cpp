#include "formats/megatron/arguments_writer.h"

#include <cmath>

#include "checkpoint/tokenizer_copy.h"
#include "formats/megatron/expert_arguments.h"
#include "formats/megatron/latent_arguments.h"
#include "formats/megatron/look_ahead_arguments.h"
#include "formats/megatron/optimizer_writer.h"
#include "formats/megatron/retro.h"
#include "formats/megatron/vision.h"
#include "models/options.h"

namespace bevatron::megatron {
namespace {

using Entries = Pickled::Entries;

/// Megatron's flags for these are integers.
Pickled whole_if_possible(double value) {
  return std::abs(value) < 0x1p53 && value == std::floor(value)
             ? Pickled(static_cast<int64_t>(value))
             : Pickled(value);
}

Entries size_arguments(const ModelSpec& model, const ExportLayout& layout) {
  return {{"num_layers", model.layers},
          {"encoder_num_layers", model.layers},
          {"hidden_size", model.hidden},
          {"ffn_hidden_size", model.ffn_hidden},
          {"num_attention_heads", model.heads},
          {"group_query_attention", model.kv_groups != model.heads},
          {"num_query_groups", model.kv_groups},
          {"kv_channels", model.head_size},
          {"max_position_embeddings", model.max_positions},
          {"true_vocab_size", model.vocab_size},
          {"padded_vocab_size", layout.padded_vocab},
          {"make_vocab_size_divisible_by", model.vocab_multiple},
          {"tensor_model_parallel_size", layout.grid.tp},
          {"pipeline_model_parallel_size", layout.pp},
          {"virtual_pipeline_model_parallel_size", {}},
          {"params_dtype", Pickled::dtype(layout.dtype)},
          {"fp16", layout.dtype == DType::f16},
          {"bf16", layout.dtype == DType::bf16},
          {"ckpt_format", "torch"},
          {"use_legacy_models", model.retro.has_value()},
          {"use_distributed_optimizer", false},
          {"transformer_impl", transformer_impl(model, layout)}};
}

Entries position_arguments(const ModelSpec& model) {
  constexpr const char* kTypes[] = {"learned_absolute", "rope", "none"};
  const RotaryConfig& rotary = model.rotary;
  const Llama3Scaling scaling = rotary.llama3.value_or(Llama3Scaling());
  Entries entries{
      {"position_embedding_type",
       rotary.yarn ? "yarn" : kTypes[static_cast<size_t>(model.positions)]},
      {"add_position_embedding", true},
      {"use_rotary_position_embeddings", false},
      {"rotary_base", whole_if_possible(rotary.base)},
      {"rotary_percent", rotary.percent},
      {"rotary_interleaved", rotary.interleaved},
      {"rotary_seq_len_interpolation_factor",
       rotary.interpolation == 1 ? Pickled() : whole_if_possible(rotary.interpolation)},
      {"use_rope_scaling", rotary.llama3.has_value()},
      {"rope_scaling_factor", scaling.factor},
      {"window_size",
       model.attention_window > 0 ? Pickled::tuple({model.attention_window - 1, 0}) : Pickled()}};
  if (const auto& yarn = rotary.yarn) {
    entries.insert(entries.end(),
                   {{"rotary_scaling_factor", yarn->factor},
                    {"yarn_original_max_position_embeddings", yarn->original_positions},
                    {"yarn_beta_fast", yarn->beta_fast},
                    {"yarn_beta_slow", yarn->beta_slow},
                    {"yarn_correction_range_round_to_int", yarn->whole_pairs},
                    {"mscale", yarn_mscale(*yarn)},
                    {"mscale_all_dim", 0.0}});
  }
  return entries;
}

Entries layer_arguments(const ModelSpec& model) {
  const bool tanh = model.activation == Activation::gelu_tanh;
  const auto [clamp, offset] = model.gate_limits;
  Entries entries{{"normalization", model.norm.kind == NormKind::rms ? "RMSNorm" : "LayerNorm"},
                  {"norm_epsilon", model.norm.epsilon},
                  {"apply_layernorm_1p", model.norm.zero_centered},
                  {"swiglu", model.activation == Activation::swiglu},
                  {"quick_geglu", model.activation == Activation::quick_geglu},
                  {"squared_relu", model.activation == Activation::squared_relu},
                  {"bias_gelu_fusion", tanh && model.linear_bias},
                  {"bias_swiglu_fusion", can_fuse_swiglu(model)},
                  {"activation_func_clamp_value", clamp > 0 ? Pickled(clamp) : Pickled()},
                  {"glu_linear_offset", offset},
                  {"openai_gelu", tanh && !model.linear_bias},
                  {"add_bias_linear", model.linear_bias},
                  {"add_qkv_bias", model.qkv_bias},
                  {"untie_embeddings_and_output_weights", !model.tied_output},
                  {"hidden_dropout", model.hidden_dropout},
                  {"attention_dropout", model.attention_dropout},
                  {"init_method_std", model.init_std}};
  visit_model_options([&]<class Field>(const ModelOption& option, Field ModelSpec::* member) {
    if (option.megatron_arg == nullptr) return;
    const Field& field = model.*member;
    if constexpr (std::is_same_v<Field, bool>) {
      entries.push_back({option.megatron_arg, field});
    } else if constexpr (std::is_enum_v<Field>) {
      entries.push_back({option.megatron_arg, choice_name(option, static_cast<int>(field))});
    } else if constexpr (std::is_same_v<Field, LayerSet>) {
      const std::vector<int64_t> digits = option.layers.digits(field, model.layers);
      entries.push_back({option.megatron_arg, field.empty()
                                                  ? Pickled()
                                                  : Pickled::list({digits.begin(), digits.end()})});
    } else if (field) {
      entries.push_back({option.megatron_arg, *field});
    }
  });
  return entries;
}

/// The files are named from the checkpoint's own folder, which may be moved or shared.
Entries tokenizer_arguments(const TokenizerSpec& source) {
  const Path folder = ".";
  const TokenizerSpec spec = TokenizerCopy{source.kind}.spec_in(folder);
  Entries entries{{"tokenizer_type", tokenizer_type(spec.kind)}};
  if (spec.kind == TokenizerKind::byte) {
    entries.insert(entries.end(), {{"vocab_size", 256}, {"byte_tokenizer", true}});
  } else if (spec.kind == TokenizerKind::null) {
    entries.emplace_back("vocab_size", source.null_vocab_size);
  } else if (spec.kind == TokenizerKind::gpt2_bpe) {
    entries.insert(entries.end(), {{"vocab_file", spec.vocab_file.string()},
                                   {"merge_file", spec.merge_file.string()}});
  } else {
    entries.emplace_back("tokenizer_model", spec.model.string());
  }
  return entries;
}

Entries training_arguments(const TrainingState& state) {
  Entries entries{{"iteration", state.progress.iteration},
                  {"consumed_train_samples", state.progress.samples},
                  {"consumed_train_tokens", state.progress.tokens},
                  {"consumed_valid_samples", state.progress.valid_samples},
                  {"seed", static_cast<int64_t>(state.seed)},
                  {"seq_length", state.seq_length}};
  const int64_t planned =
      state.data ? state.data->planned_samples : state.planned_samples.value_or(0);
  if (planned > 0) entries.emplace_back("train_samples", planned);
  if (const auto& order = state.order) {
    entries.insert(entries.end(), {{"dataloader_type", order->cyclic ? "cyclic" : "single"},
                                   {"data_sharding", order->sharded},
                                   {"micro_batch_size", order->micro_batch},
                                   {"data_parallel_size", order->dp_size}});
  }
  return entries;
}

}  // namespace

const char* tokenizer_type(TokenizerKind kind) {
  switch (kind) {
    case TokenizerKind::byte:
    case TokenizerKind::null: return "NullTokenizer";
    case TokenizerKind::gpt2_bpe: return "GPT2BPETokenizer";
    case TokenizerKind::llama2: return "Llama2Tokenizer";
    case TokenizerKind::marked_sentencepiece: return "SentencePieceTokenizer";
    default: return is_folder(kind) ? "HuggingFaceTokenizer" : "GPTSentencePieceTokenizer";
  }
}

const char* transformer_impl(const ModelSpec& model, const ExportLayout& layout) {
  return model.retro || layout.layer_kind == LayerKind::local ? "local" : "transformer_engine";
}

Pickled pickle_arguments(const CheckpointInfo& info, const ExportLayout& layout) {
  const ModelSpec usual = without_latent(info.model);
  Entries entries = size_arguments(usual, layout);
  const auto add = [&](const Entries& more) {
    entries.insert(entries.end(), more.begin(), more.end());
  };
  add(position_arguments(usual));
  add(layer_arguments(usual));
  if (info.model.has_experts()) add(mixture_arguments(info.model, layout));
  if (info.model.latent) add(latent_arguments(info.model));
  if (info.model.look_ahead.depths > 0) add(look_ahead_arguments(info.model.look_ahead));
  if (info.model.vision) add(vision_arguments(*info.model.vision));
  if (info.model.retro) add(retro_arguments(*info.model.retro));
  if (info.vocab_may_be_padded) add({{"vocab_may_be_padded", true}});
  if (info.tokenizer) add(tokenizer_arguments(*info.tokenizer));
  if (info.training) {
    add(training_arguments(*info.training));
    if (info.training->optimizer) add(optimizer_arguments(*info.training->optimizer));
  } else {
    add({{"consumed_train_samples", 0}, {"consumed_valid_samples", 0}});
  }
  return Pickled::arguments(entries);
}

bool can_fuse_swiglu(const ModelSpec& model) {
  return !model.gate_limits && !(model.has_experts() && model.linear_bias);
}

double yarn_mscale(const YarnScaling& yarn) {
  const double usual = yarn_amplitude(yarn.factor);
  return yarn.amplitude == usual ? 1 : (yarn.amplitude - 1) / (usual - 1);
}

}  // namespace bevatron::megatron

#include "formats/megatron/advice.h"

#include <array>
#include <cmath>
#include <utility>

#include "base/numbers.h"
#include "checkpoint/tokenizer_copy.h"
#include "formats/megatron/expert_arguments.h"
#include "formats/megatron/latent_arguments.h"
#include "formats/megatron/look_ahead_arguments.h"
#include "models/options.h"
#include "models/vision/presets.h"

namespace bevatron::megatron {
namespace {

void add_size_flags(CommandLine& line, const ModelSpec& model) {
  line.add("--num-layers", model.layers);
  line.add("--hidden-size", model.hidden);
  line.add("--ffn-hidden-size", model.ffn_hidden);
  line.add("--num-attention-heads", model.heads);
  line.add("--kv-channels", model.head_size);
  if (model.kv_groups != model.heads) {
    line.toggle("--group-query-attention");
    line.add("--num-query-groups", model.kv_groups);
  }
  line.add("--max-position-embeddings", model.max_positions);
  line.add("--make-vocab-size-divisible-by", model.vocab_multiple);
}

/// Megatron's --rotary-base takes only these.
bool has_whole_base(const ModelSpec& model) {
  return model.rotary.base == std::floor(model.rotary.base);
}

/// `turns` tells whether any channels are rotary ones.
void add_position_flags(CommandLine& line, const ModelSpec& model, bool turns) {
  constexpr std::array kTypes{"learned_absolute", "rope", "none"};
  line.add("--position-embedding-type",
           model.rotary.yarn ? "yarn" : kTypes.at(static_cast<size_t>(model.positions)));
  if (model.attention_window > 0) {
    line.add("--window-size", fmt::format("{},0", model.attention_window - 1));
  }
  if (!turns) return;
  const RotaryConfig& rotary = model.rotary;
  if (has_whole_base(model)) line.add("--rotary-base", fmt::format("{:.0f}", rotary.base));
  line.add("--rotary-percent", rotary.percent);
  if (rotary.interleaved) {
    line.toggle("--rotary-interleaved");
    line.toggle("--no-rope-fusion");
  }
  if (rotary.interpolation != 1) {
    line.add("--rotary-seq-len-interpolation-factor", rotary.interpolation);
  }
  if (const auto& yarn = rotary.yarn) {
    line.add("--rotary-scaling-factor", yarn->factor);
    line.add("--yarn-original-max-position-embeddings", yarn->original_positions);
    line.add("--yarn-beta-fast", yarn->beta_fast);
    line.add("--yarn-beta-slow", yarn->beta_slow);
    line.toggle("--no-yarn-correction-range-round-to-int", !yarn->whole_pairs);
    line.add("--mscale", yarn_mscale(*yarn));
  }
  if (rotary.llama3) {
    line.toggle("--use-rope-scaling");
    line.add("--rope-scaling-factor", rotary.llama3->factor);
  }
}

void add_layer_flags(CommandLine& line, const ModelSpec& model) {
  const bool tanh = model.activation == Activation::gelu_tanh;
  const bool swiglu = model.activation == Activation::swiglu;
  line.add("--normalization", model.norm.kind == NormKind::rms ? "RMSNorm" : "LayerNorm");
  line.add("--norm-epsilon", model.norm.epsilon);
  line.toggle("--apply-layernorm-1p", model.norm.zero_centered);
  line.toggle("--swiglu", swiglu);
  line.toggle("--quick-geglu", model.activation == Activation::quick_geglu);
  line.toggle("--squared-relu", model.activation == Activation::squared_relu);
  line.toggle("--openai-gelu", tanh && !model.linear_bias);
  line.toggle("--no-bias-gelu-fusion", !tanh && !swiglu);
  line.toggle("--no-bias-swiglu-fusion", swiglu && !can_fuse_swiglu(model));
  const auto [clamp, offset] = model.gate_limits;
  if (clamp > 0) line.add("--activation-func-clamp-value", clamp);
  if (offset != 0) line.add("--glu-linear-offset", offset);
  line.toggle("--disable-bias-linear", !model.linear_bias);
  line.toggle("--add-qkv-bias", model.qkv_bias && !model.linear_bias);
  line.toggle("--untie-embeddings-and-output-weights", !model.tied_output);
  line.add("--hidden-dropout", model.hidden_dropout);
  line.add("--attention-dropout", model.attention_dropout);
  for (const auto& [option, value] : set_options(model)) {
    if (option.megatron_arg == nullptr) continue;
    value.empty() ? line.toggle(option.flag) : line.add(option.flag, value);
  }
}

void add_retro_flags(CommandLine& line, const RetroConfig& retro) {
  line.toggle("--use-legacy-models");
  line.toggle("--retro-add-retriever");
  line.add("--retro-num-neighbors", retro.neighbours);
  line.add("--retro-num-retrieved-chunks", retro.retrieved_chunks);
  line.add("--retro-encoder-layers", retro.encoder_layers);
  line.add("--retro-encoder-hidden-dropout", retro.encoder_hidden_dropout);
  line.add("--retro-encoder-attention-dropout", retro.encoder_attention_dropout);
  line.add("--retro-attention-gate", retro.attention_gate);
}

void add_vision_flags(CommandLine& line, const VisionConfig& vision, const ImageFormat& format) {
  line.add("--vision-model-type", name_of(vision.tower.kind));
  line.add("--img-h", vision.tower.tile_height);
  line.add("--img-w", vision.tower.tile_width);
  line.add("--patch-dim", vision.tower.patch);
  line.toggle("--disable-vision-class-token", vision.drop_class_token);
  line.toggle("--pixel-shuffle", vision.pixel_shuffle);
  if (format.tiling.max_tiles > 1) {
    line.toggle("--use-tiling");
    line.add("--max-num-tiles", format.tiling.max_tiles);
  }
  line.toggle("--use-thumbnail", format.tiling.thumbnail);
  line.toggle("--use-tile-tags", format.tile_tags);
  if (format.before_image == "<Image>") line.add("--image-tag-type", "nvlm");
  if (format.before_image == "<img>") line.add("--image-tag-type", "internvl");
  if (!format.prompt_format.empty()) line.add("--tokenizer-prompt-format", format.prompt_format);
}

bool has_no_files(const TokenizerSpec& spec) {
  return spec.kind == TokenizerKind::byte || spec.kind == TokenizerKind::null;
}

void add_tokenizer_flags(CommandLine& line, const CheckpointInfo& info, int64_t ids) {
  const TokenizerSpec spec = TokenizerCopy{info.tokenizer.value().kind}.spec_in(info.folder);
  const bool is_multimodal = info.model.vision && is_folder(spec.kind);
  line.add("--tokenizer-type", is_multimodal ? "MultimodalTokenizer" : tokenizer_type(spec.kind));
  if (has_no_files(spec)) {
    line.add("--vocab-size", ids - 1);
  } else if (spec.kind == TokenizerKind::gpt2_bpe) {
    line.add("--vocab-file", spec.vocab_file.string());
    line.add("--merge-file", spec.merge_file.string());
  } else {
    line.add("--tokenizer-model", spec.model.string());
  }
}

/// Whether Megatron pads a tokenizer of `ids` ids to the rows that were written. Since 0.18, its
/// NullTokenizer has one id fewer.
bool pads_alike(const CheckpointInfo& info, const ExportLayout& layout, int64_t ids) {
  const auto fits = [&](int64_t size) {
    return round_up(size, info.model.vocab_multiple * layout.grid.tp) == layout.padded_vocab;
  };
  return info.tokenizer && fits(ids) && (!has_no_files(*info.tokenizer) || fits(ids - 1));
}

std::string describe_export(const CheckpointInfo& info, const ExportLayout& layout) {
  const bool local = layout.layer_kind == LayerKind::local;
  const char* layers = local ? "local layers" : "Transformer Engine's layers";
  const bool with_adam = info.training && info.training->optimizer;
  std::string text =
      fmt::format("Wrote {} weights for {}, {} Adam's state.\n", name_of(layout.dtype),
                  info.model.retro ? "the legacy model" : layers, with_adam ? "with" : "without");
  if (!info.model.retro && !info.model.vision) {
    text += fmt::format(
        "Under --transformer-impl {0}, Megatron would not load the norms; for that, convert with "
        "--transformer-impl {0}.\n",
        local ? "transformer_engine" : "local");
  }
  if (info.model.has_experts() && !local) {
    text += fmt::format(
        "{0} --moe-grouped-gemm, Megatron would not load the experts; for that, convert {1} it.\n",
        layout.grouped_experts ? "Without" : "Under", layout.grouped_experts ? "without" : "with");
  }
  if (with_adam && layout.grid.ep == 1 && layout.grid.has_two_grids()) {
    text +=
        "Adam's state is for Megatron 0.20, which gives experts that are split unlike the other "
        "layers an optimizer of their own; for 0.16, convert with an "
        "--expert-model-parallel-size above 1 or with --no-save-optim.\n";
  }
  if (const int64_t padding = layout.padded_vocab - info.model.vocab_size; padding > 0) {
    text += fmt::format(
        "Megatron's softmax includes the {} rows that pad the vocabulary, which adds at most "
        "{:.2g} "
        "to the loss; --make-vocab-size-divisible-by 1 writes the fewest.\n",
        padding,
        std::log1p(static_cast<double>(padding) / static_cast<double>(info.model.vocab_size)));
  }
  return text + fmt::format("Give Megatron these flags{}:",
                            with_adam ? ", and not --use-distributed-optimizer" : "");
}

}  // namespace

LoadingAdvice loading_advice(const CheckpointInfo& info, const ExportLayout& layout) {
  const ModelSpec& model = info.model;
  CommandLine line;
  line.add("--load", info.folder.string());
  line.add("--ckpt-format", "torch");
  line.toggle("--no-load-rng", info.training.has_value());
  line.toggle("--no-load-optim", info.training && !info.training->optimizer);
  line.add("--transformer-impl", transformer_impl(model, layout));
  line.toggle("--bf16", layout.dtype == DType::bf16);
  line.toggle("--fp16", layout.dtype == DType::f16);
  line.add("--tensor-model-parallel-size", layout.grid.tp);
  line.add("--pipeline-model-parallel-size", layout.pp);
  const ModelSpec usual = without_latent(model);
  add_size_flags(line, usual);
  add_position_flags(line, usual, model.positions == PositionKind::rotary || model.latent);
  add_layer_flags(line, usual);
  if (model.has_experts()) add_mixture_flags(line, model, layout);
  if (model.latent) add_latent_flags(line, model);
  if (model.look_ahead.depths > 0) add_look_ahead_flags(line, model.look_ahead);
  if (model.retro) add_retro_flags(line, *model.retro);
  if (model.vision) {
    add_vision_flags(line, *model.vision,
                     info.image_format.value_or(standard_image_format(*model.vision)));
  }
  const int64_t ids = info.tokenizer ? make_tokenizer(*info.tokenizer)->vocab_size() : 0;
  if (info.tokenizer) add_tokenizer_flags(line, info, ids);
  // The one way to give every version of Megatron a count of rows, or a base with a fraction.
  if (!pads_alike(info, layout, ids) || !has_whole_base(model)) {
    line.toggle("--use-checkpoint-args");
    line.toggle("--no-use-tokenizer-model-from-checkpoint-args");
  }
  return {describe_export(info, layout), std::move(line.words)};
}

}  // namespace bevatron::megatron

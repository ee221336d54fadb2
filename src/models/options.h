#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/spec.h"

// What sets a model's layers apart from those of GPT-2 and LLaMA.

namespace bevatron {

struct ModelOption {
  const char* key;  ///< In checkpoint.json, which leaves it out at its default.
  const char* flag;
  const char* help;
  const char* megatron_arg = nullptr;  ///< Null if Megatron has no such option.
  bool only_in_training = false;  ///< The logits do not depend on it, so weights may go without.
  bool is_rate = false;           ///< From 0 to below 1, where other real numbers are above 0.
  std::string_view choices;       ///< Of an enum, in its order: "a|b".
  LayerSpelling layers;           ///< Of a LayerSet.
};

/// Calls visit(option, member pointer) for each option that stands alone: a bool, an enum, an
/// optional number or a LayerSet. A line here gives it its flag, its place in checkpoints, in
/// `inspect` and in Megatron's `args`, and a refusal from every export that would lose it.
void visit_model_options(const auto& visit) {
  visit(
      {.key = "layers_without_window",
       .flag = "--window-attn-skip-freq",
       .help =
           "Every Nth layer has no window. In a list such as ([1]*5+[0])*4, 1 is a layer with one.",
       .megatron_arg = "window_attn_skip_freq",
       .layers = {.one_names_members = false}},
      &ModelSpec::layers_without_window);
  visit({"layers_without_rotary", "--no-rope-freq",
         "Every Nth layer has no rotary positions. In a list, 1 is such a layer.", "no_rope_freq"},
        &ModelSpec::layers_without_rotary);
  visit({"qk_norm", "--qk-layernorm", "Norm each head's query and key.", "qk_layernorm"},
        &ModelSpec::qk_norm);
  visit({"wide_qk_norm", "--qk-norm-across-heads",
         "RMS-norm the queries, and the keys, over all heads together."},
        &ModelSpec::wide_qk_norm);
  visit({"gainless_qk_norm", "--qk-l2-norm",
         "RMS-norm each head's query and key without gains, as LLaMA 4 does.", "qk_l2_norm"},
        &ModelSpec::gainless_qk_norm);
  visit({.key = "decays_qk_norm",
         .flag = "--apply-wd-to-qk-layernorm",
         .help = "Give the norms of queries and keys weight decay, which other vectors never have.",
         .megatron_arg = "apply_wd_to_qk_layernorm",
         .only_in_training = true},
        &ModelSpec::decays_qk_norm);
  visit({"attention_scale", "--softmax-scale",
         "Multiplies attention's scores; by default 1 / sqrt(--kv-channels)."},
        &ModelSpec::attention_scale);
  visit({"attention_soft_cap", "--attn-logit-softcapping",
         "Turn each score s of attention into X tanh(s / X)."},
        &ModelSpec::attention_soft_cap);
  visit({.key = "softmax",
         .flag = "--softmax-type",
         .help = "Add nothing, 1 or a learned sink for each head to attention's denominator.",
         .megatron_arg = "softmax_type",
         .choices = "vanilla|off-by-one|learnable"},
        &ModelSpec::softmax);
  visit({"attention_gate", "--attention-output-gate",
         "Multiply the heads' outputs by the sigmoid of a fourth projection.",
         "attention_output_gate"},
        &ModelSpec::attention_gate);
  visit({.key = "output_bias",
         .flag = "--attention-output-bias",
         .help = "Whether attention's output matrix has a bias.",
         .choices = "as-mlp|yes|no"},
        &ModelSpec::output_bias);
  visit({.key = "norm_placement",
         .flag = "--norm-placement",
         .help = "Norm the input of each branch, its output, or both.",
         .choices = "before|after|both"},
        &ModelSpec::norm_placement);
  visit({"parallel_branches", "--parallel-residual",
         "Attention and the MLP both read the layer's input."},
        &ModelSpec::parallel_branches);
  visit({"embedding_multiplier", "--embedding-multiplier", "Multiplies the word embeddings."},
        &ModelSpec::embedding_multiplier);
  visit({"residual_multiplier", "--residual-multiplier",
         "Multiplies each branch as it joins the residual stream."},
        &ModelSpec::residual_multiplier);
  visit({"logit_multiplier", "--logit-multiplier", "Multiplies the logits, before any soft cap."},
        &ModelSpec::logit_multiplier);
  visit({"logit_soft_cap", "--final-logit-softcapping", "Turn each logit z into X tanh(z / X)."},
        &ModelSpec::logit_soft_cap);
  visit({.key = "embedding_dropout",
         .flag = "--embedding-dropout",
         .help = "Dropout after the embedding; by default --hidden-dropout.",
         .only_in_training = true,
         .is_rate = true},
        &ModelSpec::embedding_dropout);
  visit({.key = "embedding_init_std",
         .flag = "--embedding-init-method-std",
         .help = "In place of --init-method-std, for the tables of words and positions.",
         .megatron_arg = "embedding_init_method_std",
         .only_in_training = true},
        &ModelSpec::embedding_init_std);
  visit({.key = "untrained_id",
         .flag = "--embedding-padding-id",
         .help = "Looking this id up gives its embedding no gradient, like PyTorch's padding_idx.",
         .only_in_training = true},
        &ModelSpec::untrained_id);
}

/// For an enum.
std::string_view choice_name(const ModelOption& option, int value);
/// Nothing if the option has no such choice.
std::optional<int> find_choice(const ModelOption& option, std::string_view name);
/// As the flag takes it: a period if there is one that divides the layers, and otherwise a list.
std::string layers_text(const LayerSet& set, int64_t layers, const LayerSpelling& spelling);

/// An option as a model has it.
struct SetOption {
  ModelOption option;
  std::string value;  ///< Empty for a toggle.

  /// As on a command line.
  std::string text() const { return option.flag + (value.empty() ? "" : " " + value); }
};

/// Those that are not at their default, with the newer rotary scalings and DeltaNet's layers.
std::vector<SetOption> set_options(const ModelSpec& model);

/// Resets the options that change nothing, so that models which compute the same are equal.
void simplify_options(ModelSpec& model);

/// The length of samples where no flag gives one: the most that the model takes, or the window if
/// all layers have one.
int64_t default_sequence_length(const ModelSpec& model);

/// Why no model can have these options, each as a clause that names flags. The sizes must be valid.
std::vector<std::string> option_faults(const ModelSpec& model);

}  // namespace bevatron

#include "config/model_settings.h"

#include <algorithm>

#include "config/expert_settings.h"
#include "config/instruction_settings.h"
#include "config/latent_settings.h"
#include "config/model_changes.h"
#include "config/retro_settings.h"
#include "config/vision_settings.h"
#include "models/latent_options.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxParameters = 1'000'000'000'000'000;

class ModelReader : ModelChanges {
 public:
  using ModelChanges::ModelChanges;

  ModelSpec read(int64_t seq_length) {
    read_sizes();
    read_dropout();
    // As in Megatron, --use-checkpoint-args outranks the flags read from here on.
    saved_wins = flags.has("--use-checkpoint-args");
    read_groups();
    read_positions();
    read_blocks();
    read_latent_attention(*this);
    read_rotary(*this, seq_length);
    read_activation();
    read_gate_limits();
    read_layer_options(*this);
    read_norm_decay();
    read_experts(*this);
    refuse_unused_rotary(*this);
    read_look_ahead(*this);
    return model;
  }

 private:
  void read_sizes() {
    take("--num-layers", model.layers);
    take("--hidden-size", model.hidden);
    if (!type_sets_ffn(flags)) take("--ffn-hidden-size", model.ffn_hidden);
    take("--num-attention-heads", model.heads);
    if (!wants_latent_attention(*this)) take("--kv-channels", model.head_size);
    take("--max-position-embeddings", model.max_positions);
    take("--norm-epsilon", model.norm.epsilon);
    // These two shape no trained weight, so they cannot conflict.
    if (saved == nullptr || flags.has("--make-vocab-size-divisible-by")) {
      model.vocab_multiple = *flags.integer("--make-vocab-size-divisible-by");
    }
    if (saved == nullptr) model.init_std = *flags.real("--init-method-std");
  }

  void read_dropout() {
    if (flags.command() != Command::train && flags.command() != Command::plan) return;
    saved_wins = flags.has("--use-checkpoint-args");
    // A flag contradicts the rates of a run, but it is free to choose others than a model came
    // with.
    const bool rates_of_run =
        saved != nullptr && (saved->format == CheckpointFormat::native
                                 ? saved->training.has_value()
                                 : saved->format == CheckpointFormat::megatron && saved_wins);
    if (!rates_of_run && flags.has("--hidden-dropout")) model.embedding_dropout.reset();
    for (const auto& [flag, rate] : {std::pair{"--hidden-dropout", &model.hidden_dropout},
                                     std::pair{"--attention-dropout", &model.attention_dropout}}) {
      if (rates_of_run) {
        take(flag, *rate);
      } else if (saved == nullptr || flags.has(flag)) {
        *rate = *flags.real(flag);
      } else if (*rate > 0) {
        findings.note("{} is {}, as in {}", flag, *rate, saved->folder.string());
      }
    }
  }

  void read_groups() {
    const int64_t groups = *flags.integer("--num-query-groups");
    if (flags.has("--num-key-value-heads")) {
      findings.at_most_one_of({"--num-key-value-heads", "--num-query-groups"});
      take("--num-key-value-heads", model.kv_groups);
    } else if (flags.has("--group-query-attention")) {
      if (saved == nullptr || saved->model.kv_groups == saved->model.heads ||
          flags.has("--num-query-groups")) {
        set("--num-query-groups", model.kv_groups, groups);
      }
    } else if (groups != model.kv_groups) {
      findings.idle_without("--group-query-attention", {"--num-query-groups"});
    }
  }

  void read_positions() {
    const std::string type = flags.text("--position-embedding-type");
    if (flags.has("--position-embedding-type")) {
      const auto kind = type == "yarn" ? PositionKind::rotary
                                       : flags.choice<PositionKind>("--position-embedding-type");
      const bool same =
          model.latent && model.positions == PositionKind::rotary && kind == PositionKind::none;
      if (!same)
        set("--position-embedding-type", model.positions, kind);  // A latent model always turns.
      if (kind != PositionKind::rotary && flags.has("--use-rotary-position-embeddings")) {
        findings.problem(
            "--use-rotary-position-embeddings contradicts --position-embedding-type {}; keep one",
            type);
      }
    } else {
      take("--use-rotary-position-embeddings", model.positions, PositionKind::rotary);
    }
    if (flags.has("--no-position-embedding") && model.positions == PositionKind::learned) {
      findings.problem("--no-position-embedding needs --position-embedding-type rope or none");
    }
  }

  void read_blocks() {
    choose("--normalization", model.norm.kind);
    take("--apply-layernorm-1p", model.norm.zero_centered, true);
    take("--untie-embeddings-and-output-weights", model.tied_output, false);

    const bool had_biases = model.linear_bias;
    take("--disable-bias-linear", model.linear_bias, false);
    if (had_biases && !model.linear_bias) model.qkv_bias = false;
    take("--add-qkv-bias", model.qkv_bias, true);
  }

  void read_gate_limits() {
    if (!is_gated(model.activation)) {
      return findings.idle_without("a gated MLP",
                                   {"--activation-func-clamp-value", "--glu-linear-offset"});
    }
    take("--activation-func-clamp-value", model.gate_limits.clamp);
    take("--glu-linear-offset", model.gate_limits.offset);
  }

  /// It belongs to a run and not to the weights, so a new run does not inherit it.
  void read_norm_decay() {
    constexpr std::string_view kFlag = "--apply-wd-to-qk-layernorm";
    const bool asked = flags.has(kFlag) || flags.has("--no-weight-decay-cond-type");
    const bool resumes = saved != nullptr && saved->training && !flags.has("--finetune") &&
                         !flags.has("--pretrained-checkpoint");
    if (!resumes) {
      model.decays_qk_norm = asked;
    } else if (asked) {
      set(kFlag, model.decays_qk_norm, true);
    }
    if (model.qk_norm || model.wide_qk_norm || !asked) return;
    if (model.latent && model.latent->normed) {
      findings.problem(
          "{} does not go with --multi-latent-attention, where its effect in Megatron depends on "
          "--transformer-impl; remove it",
          kFlag);
    } else {
      findings.warn("{} has no effect without --qk-layernorm", kFlag);
    }
  }

  void read_activation() {
    if (flags.has("--geglu")) {
      findings.at_most_one_of({"--swiglu", "--squared-relu", "--geglu", "--quick-geglu"});
      const bool tanh = flags.has("--openai-gelu") || (model.activation == Activation::geglu_tanh &&
                                                       !flags.has("--no-bias-gelu-fusion"));
      return set("--geglu", model.activation,
                 tanh ? Activation::geglu_tanh : Activation::geglu_erf);
    }
    findings.at_most_one_of({"--swiglu", "--squared-relu", "--openai-gelu", "--quick-geglu"});
    // Megatron's tanh form lives in the kernel that adds the bias; without it GELU is exact.
    if (model.activation == Activation::gelu_tanh && !flags.has("--openai-gelu")) {
      take("--no-bias-gelu-fusion", model.activation, Activation::gelu_erf);
      if (saved == nullptr && !model.linear_bias) model.activation = Activation::gelu_erf;
    }
    take("--openai-gelu", model.activation, Activation::gelu_tanh);
    if (model.activation == Activation::gelu_erf)
      take("--use-te-activation-func", model.activation, Activation::gelu_tanh);
    take("--squared-relu", model.activation, Activation::squared_relu);
    take("--swiglu", model.activation, Activation::swiglu);
    take("--quick-geglu", model.activation, Activation::quick_geglu);
  }
};

/// Fills in the sizes of a fresh model that follow from the others.
void derive_sizes(ModelSpec& model, int64_t seq_length, Findings& findings) {
  if (model.layers == 0) findings.missing("--num-layers");
  if (model.hidden == 0) findings.missing("--hidden-size");
  if (model.heads == 0) findings.missing("--num-attention-heads");
  if (model.kv_groups == 0) model.kv_groups = model.heads;
  if (model.max_positions == 0) model.max_positions = seq_length;
  if (model.hidden == 0) return;

  if (model.ffn_hidden == 0) {
    const bool narrows = is_gated(model.activation) && model.activation != Activation::quick_geglu;
    model.ffn_hidden = narrows ? 8 * model.hidden / 3 / 64 * 64 : 4 * model.hidden;
    if (model.ffn_hidden == 0) {
      findings.missing(
          "--ffn-hidden-size",
          fmt::format("for a gated MLP its default rounds down to 0 at --hidden-size {}",
                      model.hidden));
    }
  }
  if (model.mixture.width == 0) model.mixture.width = model.ffn_hidden;
  if (model.head_size != 0 || model.heads == 0) return;
  if (model.hidden % model.heads == 0) {
    model.head_size = model.hidden / model.heads;
  } else {
    findings.problem(
        "--hidden-size {} is not a multiple of --num-attention-heads {}; change one, or give "
        "--kv-channels",
        model.hidden, model.heads);
  }
}

/// A record's last token is only a label, and so needs no position.
void fit_records(ModelSpec& model, int64_t record_length, Findings& findings) {
  const int64_t inputs = record_length - 1;
  if (inputs > model.max_positions && model.positions != PositionKind::learned) {
    findings.warn("records of {} tokens need more than the model's {} positions, so it gets {}",
                  record_length, model.max_positions, inputs);
    model.max_positions = inputs;
  }
  if (inputs > longest_sequence(model)) {
    findings.problem(
        "records may have {} tokens, but the model sees only {}; give --max-padding-length {}",
        record_length, longest_sequence(model), longest_sequence(model) + 1);
  }
}

void check_model(const ModelSpec& model, const CheckpointInfo* saved, int64_t seq_length,
                 Findings& findings) {
  if (model.heads > 0 && model.heads % model.kv_groups != 0) {
    findings.problem("--num-attention-heads {} is not a multiple of --num-query-groups {}",
                     model.heads, model.kv_groups);
  }
  const int64_t channels = model.rotary_head_size();
  const int64_t turning = model.rotary.channels(channels);
  const bool trained_so =
      saved != nullptr && saved->model.rotary.percent == model.rotary.percent && turning < channels;
  if (turns_channels(model) && channels > 0 && (!model.latent || channels % 2 == 0) &&
      (turning == 0 || (turning % 2 != 0 && !trained_so))) {
    findings.problem(
        "rotary positions turn pairs of channels, but --rotary-percent {} of a head's {} channels "
        "is {}; make that even and above 0",
        model.rotary.percent, channels, turning);
  }
  if (seq_length > model.max_positions) {
    findings.problem(
        "--seq-length {} is above --max-position-embeddings {}; lower the one, or "
        "raise the other",
        seq_length, model.max_positions);
  }
  if (model.heads == 0) return;  // That has been reported, and no layer can be built.
  const std::vector<std::string> faults = option_faults(model);
  for (const std::string& fault : faults) findings.problem("{}", fault);
  if (!faults.empty()) return;
  if (const int64_t count = parameter_count(model); count > kMaxParameters) {
    findings.problem(
        "the model would have {:.1e} parameters; check --num-layers, --hidden-size and "
        "--ffn-hidden-size",
        static_cast<double>(count));
  }
}

}  // namespace

int64_t read_seq_length(const Flags& flags, const CheckpointInfo* saved, Findings& findings) {
  if (const auto given = flags.integer("--seq-length")) return *given;
  if (saved == nullptr) {
    findings.missing("--seq-length");
    return 0;
  }
  if (saved->training && saved->training->seq_length > 0) return saved->training->seq_length;
  const int64_t longest = default_sequence_length(saved->model);
  findings.note("--seq-length is not given, so samples have the model's full {} tokens", longest);
  return longest;
}

ModelSpec read_model(const Flags& flags, const CheckpointInfo* saved, int64_t vocab_size,
                     int64_t seq_length, Findings& findings) {
  ModelSpec model = ModelReader(flags, saved, findings).read(seq_length);
  apply_language_model_type(model, flags, saved, findings);
  if (saved == nullptr) {
    model.vocab_size = vocab_size;
    derive_sizes(model, seq_length, findings);
  }
  if (saved != nullptr && vocab_size > model.vocab_size) {
    model.vocab_size = vocab_size;
    if (flags.has("--init-method-std")) model.init_std = *flags.real("--init-method-std");
  }
  model.retro = read_retro(flags, saved, findings);
  add_vision(model, flags, saved, seq_length, findings);
  check_retro_model(model, flags, saved, findings);
  if (reads_instructions(flags)) {
    fit_records(model, seq_length, findings);
    seq_length = 0;
  }
  simplify_options(model);
  check_model(model, saved, seq_length, findings);
  return model;
}

}  // namespace bevatron

#include "config/model_settings.h"

#include <algorithm>
#include <array>

#include "config/retro_settings.h"
#include "config/vision_settings.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxParameters = 1'000'000'000'000'000;

std::string show(int64_t value) { return std::to_string(value); }
std::string show(double value) { return fmt::format("{}", value); }
std::string show(std::optional<double> value) { return value ? show(*value) : "none of its own"; }
std::string show(NormKind kind) { return kind == NormKind::rms ? "RMSNorm" : "LayerNorm"; }
std::string show(PositionKind kind) {
  return std::array{"learned_absolute", "rope", "none"}[static_cast<int>(kind)];
}
std::string show(Activation kind) {
  return std::array{"tanh GELU", "exact GELU", "squared ReLU", "SwiGLU"}[static_cast<int>(kind)];
}
std::string show(const std::optional<Llama3Scaling>& scaling) {
  return scaling ? fmt::format("a factor of {}", scaling->factor) : "no scaling";
}

template <class T>
std::string describe_conflict(std::string_view flag, const T& wanted, const Path& folder,
                              const T& saved) {
  if constexpr (std::is_same_v<T, bool>) {
    return fmt::format("{} is given, but {} was made without it", flag, folder.string());
  } else {
    return fmt::format("{} asks for {}, but {} has {}", flag, show(wanted), folder.string(),
                       show(saved));
  }
}

bool same_tensors(const ModelSpec& left, const ModelSpec& right) {
  return std::ranges::equal(
      logical_tensors(left), logical_tensors(right),
      [](auto& one, auto& other) { return one.name == other.name && one.shape == other.shape; });
}

/// Applies flags to a model that starts as the checkpoint's, or as the defaults.
class ModelReader {
 public:
  ModelReader(const Flags& flags, const CheckpointInfo* saved, Findings& findings)
      : flags_(flags), saved_(saved), findings_(findings) {
    if (saved != nullptr) model_ = saved->model;
  }

  ModelSpec read() {
    read_sizes();
    read_dropout();
    // As in Megatron, --use-checkpoint-args outranks the flags read from here on.
    saved_wins_ = flags_.has("--use-checkpoint-args");
    read_groups();
    read_positions();
    read_rotary();
    read_blocks();
    visit_model_options(
        [&](const ModelOption& option, auto member) { take(option, model_.*member); });
    if (model_.embedding_dropout == model_.hidden_dropout) model_.embedding_dropout.reset();
    return model_;
  }

 private:
  /// Sets a field of model_ as `flag` asks. Against a checkpoint, a change to the shape of any
  /// tensor is a problem, and any other change gets a warning.
  template <class T>
  void set(std::string_view flag, T& field, const T& wanted) {
    const T before = std::exchange(field, wanted);
    if (saved_ == nullptr || before == wanted) return;
    const std::string conflict = describe_conflict(flag, wanted, saved_->folder, before);
    if (saved_wins_ && !flags_.overrides(flag)) {
      field = before;
      findings_.warn("{}; the checkpoint wins, because of --use-checkpoint-args", conflict);
    } else if (same_tensors(model_, saved_->model)) {
      findings_.warn("{}; the flag wins", conflict);
    } else {
      field = before;
      findings_.problem("{}, so its weights do not fit; remove the flag", conflict);
    }
  }

  void take(std::string_view flag, int64_t& field) {
    if (flags_.has(flag)) set(flag, field, *flags_.integer(flag));
  }
  void take(std::string_view flag, double& field) {
    if (flags_.has(flag)) set(flag, field, *flags_.real(flag));
  }
  template <class T>
  void take(std::string_view toggle, T& field, T value) {
    if (flags_.has(toggle)) set(toggle, field, value);
  }
  void take(const ModelOption& option, bool& field) { take(option.flag, field, true); }
  void take(const ModelOption& option, std::optional<double>& field) {
    if (flags_.has(option.flag)) set(option.flag, field, flags_.real(option.flag));
  }
  template <class Enum>
  void choose(std::string_view flag, Enum& field) {
    take(flag, field, flags_.choice<Enum>(flag));
  }

  void read_sizes() {
    take("--num-layers", model_.layers);
    take("--hidden-size", model_.hidden);
    if (!type_sets_ffn(flags_)) take("--ffn-hidden-size", model_.ffn_hidden);
    take("--num-attention-heads", model_.heads);
    take("--kv-channels", model_.head_size);
    take("--max-position-embeddings", model_.max_positions);
    take("--norm-epsilon", model_.norm.epsilon);
    // These two shape no trained weight, so they cannot conflict.
    if (saved_ == nullptr || flags_.has("--make-vocab-size-divisible-by")) {
      model_.vocab_multiple = *flags_.integer("--make-vocab-size-divisible-by");
    }
    if (saved_ == nullptr) model_.init_std = *flags_.real("--init-method-std");
  }

  void read_dropout() {
    if (flags_.command() != Command::train && flags_.command() != Command::plan) return;
    saved_wins_ = flags_.has("--use-checkpoint-args");
    // A flag contradicts the rates of a run, but it is free to choose others than a model came
    // with.
    const bool rates_of_run =
        saved_ != nullptr && (saved_->format == CheckpointFormat::native
                                  ? saved_->training.has_value()
                                  : saved_->format == CheckpointFormat::megatron && saved_wins_);
    if (!rates_of_run && flags_.has("--hidden-dropout")) model_.embedding_dropout.reset();
    for (const auto& [flag, rate] : {std::pair{"--hidden-dropout", &model_.hidden_dropout},
                                     std::pair{"--attention-dropout", &model_.attention_dropout}}) {
      if (rates_of_run) {
        take(flag, *rate);
      } else if (saved_ == nullptr || flags_.has(flag)) {
        *rate = *flags_.real(flag);
      } else if (*rate > 0) {
        findings_.note("{} is {}, as in {}", flag, *rate, saved_->folder.string());
      }
    }
  }

  void read_groups() {
    const int64_t groups = *flags_.integer("--num-query-groups");
    if (flags_.has("--num-key-value-heads")) {
      findings_.at_most_one_of({"--num-key-value-heads", "--num-query-groups"});
      take("--num-key-value-heads", model_.kv_groups);
    } else if (flags_.has("--group-query-attention")) {
      if (saved_ == nullptr || saved_->model.kv_groups == saved_->model.heads ||
          flags_.has("--num-query-groups")) {
        set("--num-query-groups", model_.kv_groups, groups);
      }
    } else if (groups != model_.kv_groups) {
      findings_.idle_without("--group-query-attention", {"--num-query-groups"});
    }
  }

  void read_positions() {
    const std::string type = flags_.text("--position-embedding-type");
    if (flags_.has("--position-embedding-type")) {
      choose("--position-embedding-type", model_.positions);
      if (type != "rope" && flags_.has("--use-rotary-position-embeddings")) {
        findings_.problem(
            "--use-rotary-position-embeddings contradicts --position-embedding-type {}; keep one",
            type);
      }
    } else {
      take("--use-rotary-position-embeddings", model_.positions, PositionKind::rotary);
    }
    if (flags_.has("--no-position-embedding") && model_.positions == PositionKind::learned) {
      findings_.problem("--no-position-embedding needs --position-embedding-type rope or none");
    }
  }

  void read_rotary() {
    if (model_.positions != PositionKind::rotary) {
      findings_.idle_without("--position-embedding-type rope",
                             {"--rotary-base", "--rotary-percent", "--rotary-interleaved",
                              "--rotary-seq-len-interpolation-factor", "--use-rope-scaling"});
      return;
    }
    RotaryConfig& rotary = model_.rotary;
    take("--rotary-base", rotary.base);
    take("--rotary-percent", rotary.percent);
    take("--rotary-interleaved", rotary.interleaved, true);
    take("--rotary-seq-len-interpolation-factor", rotary.interpolation);
    if (!flags_.has("--use-rope-scaling") && !rotary.llama3) {
      findings_.idle_without("--use-rope-scaling", {"--rope-scaling-factor"});
      return;
    }
    Llama3Scaling scaling = rotary.llama3.value_or(Llama3Scaling{});
    const bool has_factor = flags_.has("--rope-scaling-factor");
    if (has_factor) scaling.factor = *flags_.real("--rope-scaling-factor");
    set(has_factor ? "--rope-scaling-factor" : "--use-rope-scaling", rotary.llama3,
        std::optional(scaling));
  }

  void read_blocks() {
    choose("--normalization", model_.norm.kind);
    take("--apply-layernorm-1p", model_.norm.zero_centered, true);
    take("--untie-embeddings-and-output-weights", model_.tied_output, false);

    const bool had_biases = model_.linear_bias;
    take("--disable-bias-linear", model_.linear_bias, false);
    if (had_biases && !model_.linear_bias) model_.qkv_bias = false;
    take("--add-qkv-bias", model_.qkv_bias, true);

    findings_.at_most_one_of({"--swiglu", "--squared-relu", "--openai-gelu"});
    // Megatron's tanh form lives in the kernel that adds the bias; without it GELU is exact.
    if (model_.activation == Activation::gelu_tanh && !flags_.has("--openai-gelu")) {
      take("--no-bias-gelu-fusion", model_.activation, Activation::gelu_erf);
      if (saved_ == nullptr && !model_.linear_bias) model_.activation = Activation::gelu_erf;
    }
    take("--openai-gelu", model_.activation, Activation::gelu_tanh);
    take("--squared-relu", model_.activation, Activation::squared_relu);
    take("--swiglu", model_.activation, Activation::swiglu);
  }

  const Flags& flags_;
  const CheckpointInfo* saved_;
  Findings& findings_;
  ModelSpec model_;
  bool saved_wins_ = false;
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
    model.ffn_hidden =
        is_gated(model.activation) ? 8 * model.hidden / 3 / 64 * 64 : 4 * model.hidden;
    if (model.ffn_hidden == 0) {
      findings.missing(
          "--ffn-hidden-size",
          fmt::format("under --swiglu its default rounds down to 0 at --hidden-size {}",
                      model.hidden));
    }
  }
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

void check_model(const ModelSpec& model, int64_t seq_length, Findings& findings) {
  if (model.heads > 0 && model.heads % model.kv_groups != 0) {
    findings.problem("--num-attention-heads {} is not a multiple of --num-query-groups {}",
                     model.heads, model.kv_groups);
  }
  const auto turning =
      static_cast<int64_t>(static_cast<double>(model.head_size) * model.rotary.percent);
  if (model.positions == PositionKind::rotary && model.head_size > 0 &&
      (turning == 0 || turning % 2 != 0)) {
    findings.problem(
        "rotary positions turn pairs of channels, but --rotary-percent {} of a head's {} channels "
        "is {}; make that even and above 0",
        model.rotary.percent, model.head_size, turning);
  }
  if (seq_length > model.max_positions) {
    findings.problem(
        "--seq-length {} is above --max-position-embeddings {}; lower the one, or "
        "raise the other",
        seq_length, model.max_positions);
  } else if (model.attention_window > 0 && seq_length > model.attention_window) {
    findings.problem(
        "--seq-length {} is above the model's sliding window of {}, and windows are "
        "not supported; lower it",
        seq_length, model.attention_window);
  }
  if (model.retro && model.qk_norm)
    findings.problem("a Retro model cannot have --qk-layernorm; remove it");
  if (model.heads == 0) return;  // That has been reported, and no layer can be built.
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
  const int64_t longest = longest_sequence(saved->model);
  findings.note("--seq-length is not given, so samples have the model's full {} tokens", longest);
  return longest;
}

ModelSpec read_model(const Flags& flags, const CheckpointInfo* saved, int64_t vocab_size,
                     int64_t seq_length, Findings& findings) {
  ModelSpec model = ModelReader(flags, saved, findings).read();
  apply_language_model_type(model, flags, saved, findings);
  if (saved == nullptr) {
    model.vocab_size = vocab_size;
    derive_sizes(model, seq_length, findings);
  }
  if (saved != nullptr && vocab_size > model.vocab_size) {
    model.vocab_size = vocab_size;
    if (flags.has("--init-method-std")) model.init_std = *flags.real("--init-method-std");
  }
  add_vision(model, flags, saved, seq_length, findings);
  model.retro = read_retro(flags, saved, findings);
  check_retro_model(model, flags, saved, findings);
  if (flags.has("--dataset")) {
    fit_records(model, seq_length, findings);
    seq_length = 0;
  }
  check_model(model, seq_length, findings);
  return model;
}

}  // namespace bevatron

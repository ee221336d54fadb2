#include "config/doubts.h"

#include <algorithm>
#include <array>
#include <set>

#include "formats/amended.h"

namespace bevatron {
namespace {

constexpr std::string_view kRopeFactor = "--rope-scaling-factor";
constexpr std::string_view kInterpolation = "--rotary-seq-len-interpolation-factor";
constexpr std::string_view kKeepRotary = "--keep-rotary-settings";
constexpr std::string_view kAttentionGate = "--retro-attention-gate";
constexpr std::string_view kTowerHeads = "--vision-num-attention-heads";

/// The flags that settle each doubt. The first states the setting.
constexpr auto kSettlingFlags = std::to_array<std::pair<Doubt, std::string_view>>({
    {Doubt::norm_epsilon, "--norm-epsilon"},
    {Doubt::rotary_base, "--rotary-base"},
    {Doubt::max_positions, "--max-position-embeddings"},
    {Doubt::tower_heads, kTowerHeads},
    {Doubt::chunk_length, "--retro-gpt-chunk-length"},
    {Doubt::chunk_length, kAttentionGate},
    {Doubt::rope_factor, kRopeFactor},
    {Doubt::rope_interpolation, kInterpolation},
    {Doubt::legacy_rotary_base, "--rotary-base"},
    {Doubt::legacy_rope_scaling, kRopeFactor},
    {Doubt::core_retro_encoder, kAttentionGate},
});

std::string_view stating_flag(Doubt doubt) {
  return std::ranges::find(kSettlingFlags, doubt, [](auto& entry) { return entry.first; })->second;
}

class DoubtSettler {
 public:
  DoubtSettler(const Source& source, const Flags& flags, Findings& findings)
      : info_(*source.info()),
        is_new_run_(source.weights_only),
        flags_(flags),
        findings_(findings) {}

  CheckpointInfo settle() && {
    for (const Doubt doubt : std::exchange(info_.doubts, {})) settle(doubt);
    return std::move(info_);
  }

 private:
  void settle(Doubt doubt) {
    ModelSpec& model = info_.model;
    switch (doubt) {
      case Doubt::norm_epsilon: return take(doubt, model.norm.epsilon);
      case Doubt::max_positions: return take(doubt, model.max_positions);
      case Doubt::rotary_base:
        if (flags_.text("--position-embedding-type") != "none") take(doubt, model.rotary.base);
        return;
      case Doubt::chunk_length:
        if (take_gate() != 0) take(doubt, model.retro->chunk_length);
        return;
      case Doubt::tower_heads: return confirm_heads(model.vision->tower);
      case Doubt::rope_factor:
        return choose(doubt, model.rotary.llama3->factor, 8, "pretrain_gpt.py");
      case Doubt::rope_interpolation:
        return choose(doubt, model.rotary.interpolation, 1, "pretrain_gpt.py before 0.19");
      case Doubt::legacy_rotary_base:
        return choose(doubt, model.rotary.base, RotaryConfig().base, "legacy model");
      case Doubt::legacy_rope_scaling:
        return choose(doubt, model.rotary.llama3->factor, 1, "legacy model");
      case Doubt::idle_openai_gelu: return refuse_openai_gelu();
      case Doubt::core_retro_encoder: return refuse_core_retro();
    }
  }

  template <class T>
  void take(Doubt doubt, T& field) {
    const std::string_view flag = stating_flag(doubt);
    // Pai's scripts state the model, so a flag that they leave out has its default there too.
    const bool is_stated = flags_.has("--patch-tokenizer-type") && flags_.has("--num-layers") &&
                           flags_.real(flag).has_value();
    if (flags_.has(flag) || is_stated) {
      field = static_cast<T>(*flags_.real(flag));
    } else if (!flags_.is_faulty(flag)) {
      std::string_view otherwise =
          ", or put the model's Hugging Face config.json beside the tracker";
      if (doubt == Doubt::chunk_length) {
        otherwise = is_converting() ? "" : ", or the project that it was trained with";
      }
      refuse(fmt::format("does not record its {}; give that flag{}", flag, otherwise));
    }
  }

  void confirm_heads(const TowerConfig& tower) {
    if (flags_.has(kTowerHeads) && flags_.integer(kTowerHeads) == tower.heads) return;
    refuse(fmt::format(
        "has a tower that is not of Megatron's width, and does not record its heads. If they are "
        "still {} wide, say so with {} {}; otherwise load it from a Hugging Face folder",
        tower.head_size, kTowerHeads, tower.heads));
  }

  /// The run's own script has the recorded value whether or not that took effect, so the same
  /// number on the command line settles nothing. `in_effect` is what Megatron's `program` uses.
  void choose(Doubt doubt, double& value, double in_effect, std::string_view program) {
    const std::string_view flag = stating_flag(doubt);
    if (flags_.has(flag) && (flags_.real(flag) != value || value == in_effect)) {
      value = *flags_.real(flag);
    } else if (!flags_.has(kKeepRotary)) {
      refuse(
          fmt::format("records {0} {1}, but Megatron's {2} ignores that flag and uses {3}. Give "
                      "{0} {3} if that "
                      "trained it, or {4} if it was trained with the recorded value",
                      flag, value, program, in_effect, kKeepRotary));
    }
  }

  void refuse_openai_gelu() {
    if (!flags_.has("--openai-gelu")) return;
    refuse(
        "was trained with exact GELU, since Megatron Core ignores --openai-gelu; remove the flag");
  }

  void refuse_core_retro() {
    if (take_gate() == 0) return;
    constexpr std::string_view kDifference =
        "holds Megatron Core's Retro, whose encoder adds its cross-attention to the normalised "
        "input and not, as here, to the input itself";
    if (is_new_run_) {
      findings_.warn("{} {}, so this run begins with other outputs than Megatron's",
                     info_.folder.string(), kDifference);
    } else {
      refuse(fmt::format(
          "{}. Adapt it with `bevatron train --finetune`, or give --retro-attention-gate 0",
          kDifference));
    }
  }

  /// Retro's gate. Commands that run the model apply that flag themselves.
  double take_gate() {
    double& recorded = info_.model.retro->attention_gate;
    const double gate = flags_.has(kAttentionGate) ? *flags_.real(kAttentionGate) : recorded;
    if (is_converting()) recorded = gate;
    return gate;
  }

  bool is_converting() const { return flags_.command() == Command::convert; }

  void refuse(const std::string& fault) {
    if (flags_.command() == Command::plan) {
      findings_.warn("training will refuse: {} {}", info_.folder.string(), fault);
    } else {
      findings_.problem("{} {}", info_.folder.string(), fault);
    }
  }

  CheckpointInfo info_;
  bool is_new_run_;
  const Flags& flags_;
  Findings& findings_;
};

/// `convert` takes these flags for no other purpose.
void note_idle_flags(const CheckpointInfo& info, const Flags& flags, Findings& findings) {
  std::set<std::string_view> idle;
  for (const auto& [doubt, flag] : kSettlingFlags) {
    if (flags.has(flag)) idle.insert(flag);
  }
  for (const auto& [doubt, flag] : kSettlingFlags) {
    if (std::ranges::count(info.doubts, doubt) > 0) idle.erase(flag);
  }
  for (const std::string_view flag : idle) {
    findings.warn("{} has no effect: {} leaves no doubt about it, and is converted as it is", flag,
                  info.folder.string());
  }
}

}  // namespace

void settle_doubts(Source& source, const Flags& flags, Findings& findings) {
  constexpr std::array kUsers{Command::train, Command::plan,  Command::eval,   Command::generate,
                              Command::chat,  Command::serve, Command::convert};
  if (!source.checkpoint || std::ranges::count(kUsers, flags.command()) == 0) return;
  if (flags.command() == Command::convert) note_idle_flags(*source.info(), flags, findings);
  if (source.info()->doubts.empty()) return;
  CheckpointInfo info = DoubtSettler(source, flags, findings).settle();
  source.checkpoint = amend(std::move(source.checkpoint), std::move(info));
}

}  // namespace bevatron

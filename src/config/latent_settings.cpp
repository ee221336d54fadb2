#include "config/latent_settings.h"

namespace bevatron {
namespace {

constexpr std::string_view kLatentFlag = "--multi-latent-attention";

void stay_without_latent(const Flags& flags, Findings& findings) {
  findings.idle_without(
      kLatentFlag, {"--q-lora-rank", "--kv-lora-rank", "--qk-head-dim", "--qk-pos-emb-head-dim",
                    "--v-head-dim", "--latent-norm-epsilon"});
  if (flags.text("--rope-type") == "yarn") {
    findings.problem(
        "--rope-type yarn is for {}; other attention takes --position-embedding-type yarn",
        kLatentFlag);
  }
}

/// A loaded model keeps its own settings of these.
void refuse_beside_latent(const Flags& flags, Findings& findings) {
  for (const char* flag : {"--add-qkv-bias", "--rotary-interleaved", "--use-rope-scaling",
                           "--rotary-seq-len-interpolation-factor"}) {
    if (!flags.has(flag)) continue;
    findings.problem("{} does not go with {}, where Megatron does not follow it; remove it", flag,
                     kLatentFlag);
  }
}

void report_modules(const ModelChanges& changes, int64_t before) {
  const int64_t now = changes.model.look_ahead.modules();
  const std::string folder = changes.saved->folder.string();
  if (now > before) {
    changes.findings.note("{} has {} of the {} modules of --mtp-num-layers; the rest start fresh",
                          folder, before, now);
  } else if (now < before) {
    changes.findings.warn(
        "{} has {} modules of multi-token prediction, and this run and its checkpoints keep {}",
        folder, before, now);
  }
}

}  // namespace

bool wants_latent_attention(const ModelChanges& changes) {
  return changes.saved != nullptr ? changes.saved->model.latent.has_value()
                                  : changes.flags.has(kLatentFlag);
}

void read_latent_attention(ModelChanges& changes) {
  const Flags& flags = changes.flags;
  Findings& findings = changes.findings;
  ModelSpec& model = changes.model;
  if (!wants_latent_attention(changes)) {
    if (!flags.has(kLatentFlag)) return stay_without_latent(flags, findings);
    return findings.problem(
        "{} is given, but {} was made without it, so its weights do not fit; remove the flag",
        kLatentFlag, changes.saved->folder.string());
  }
  refuse_beside_latent(flags, findings);
  if (flags.has("--kv-channels")) {
    findings.note(
        "--kv-channels has no effect: --qk-head-dim, --qk-pos-emb-head-dim and --v-head-dim size "
        "latent attention's heads");
  }
  if (!model.latent) {
    model.latent = LatentShape();
    model.qkv_bias = false;
    model.rotary.interleaved = true;
  }
  LatentShape& shape = *model.latent;
  changes.take("--q-lora-rank", shape.query_rank);
  changes.take("--kv-lora-rank", shape.key_value_rank);
  changes.take("--qk-head-dim", shape.plain_size);
  changes.take("--qk-pos-emb-head-dim", shape.rotary_size);
  changes.take("--v-head-dim", shape.value_size);
  changes.take("--qk-layernorm", shape.normed, true);
  model.head_size = shape.plain_size + shape.rotary_size;

  constexpr std::string_view kEpsilon = "--latent-norm-epsilon";
  if (!shape.normed) {
    findings.idle_without("--qk-layernorm", {kEpsilon});
  } else if (flags.has(kEpsilon) &&
             (shape.norm_epsilon || flags.real(kEpsilon) != model.norm.epsilon)) {
    changes.set(kEpsilon, shape.norm_epsilon, flags.real(kEpsilon));
  }
}

void read_look_ahead(ModelChanges& changes) {
  constexpr std::string_view kDepths = "--mtp-num-layers";
  constexpr std::string_view kFactor = "--mtp-loss-scaling-factor";
  constexpr std::string_view kRepeated = "--mtp-use-repeated-layer";
  constexpr std::string_view kDetached = "--mtp-detach-heads";
  const Flags& flags = changes.flags;
  LookAhead& ahead = changes.model.look_ahead;
  if (flags.command() != Command::train && flags.command() != Command::plan) {
    ahead = {};  // Only training runs the modules.
    return;
  }
  const LookAhead before = ahead;
  // The other settings belong to a run, and a flag that contradicts them deserves a word.
  const auto take = [&]<class T>(std::string_view flag, T& field, T wanted) {
    if (!flags.has(flag) || field == wanted) return;
    const bool contradicts = before.depths > 0 && changes.saved->training;
    const bool keeps = before.depths > 0 && changes.saved_wins && !flags.overrides(flag);
    if (contradicts || keeps) {
      changes.findings.warn(
          "{} is not as in {}; {}", flag, changes.saved->folder.string(),
          keeps ? "the checkpoint wins, because of --use-checkpoint-args" : "the flag wins");
    }
    if (!keeps) field = wanted;
  };
  take(kDepths, ahead.depths, flags.integer(kDepths).value_or(0));
  if (ahead.depths > 0) {
    take(kFactor, ahead.loss_factor, *flags.real(kFactor));
    take(kRepeated, ahead.repeated, true);
    take(kDetached, ahead.detached, true);
  } else if (!flags.is_faulty(kDepths)) {
    changes.findings.idle_without(kDepths, {kFactor, kRepeated, kDetached});
  }
  if (changes.saved != nullptr) report_modules(changes, before.modules());
}

}  // namespace bevatron

#include "config/optimizer_settings.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "config/sharding_settings.h"

namespace bevatron {
namespace {

constexpr int kDeepSpeedScalePower = 16;

/// The flag's value. Megatron-DeepSpeed builds its own optimizer, whatever the file says.
double flag_wins(const Flags& flags, std::string_view flag, const DeepSpeedFile& deepspeed,
                 std::string_view key, Findings& findings, size_t entry = 0) {
  const double value = *flags.real(flag);
  const std::vector<double> filed = deepspeed.reals(key);
  if (entry < filed.size() && filed[entry] != value) {
    findings.warn("{} is {}, but {} is {}{}; the flag wins", deepspeed.place(key), filed[entry],
                  flag, value, flags.has(flag) ? "" : " by default");
  }
  return value;
}

double read_rule_setting(const Flags& flags, std::string_view flag, const DeepSpeedFile& deepspeed,
                         Findings& findings) {
  constexpr std::string_view kBetas = "optimizer.params.betas";
  if (flag == "--adam-beta1") return flag_wins(flags, flag, deepspeed, kBetas, findings, 0);
  if (flag == "--adam-beta2") return flag_wins(flags, flag, deepspeed, kBetas, findings, 1);
  if (flag == "--adam-eps")
    return flag_wins(flags, flag, deepspeed, "optimizer.params.eps", findings);
  return flags.number(flag);
}

/// Other optimizers do not care how weights are joined, so under them these have no effect.
constexpr std::pair<std::string_view, std::string_view> kJoinedForMuon[] = {
    {"--mla-down-proj-fusion", "orthogonalize two projections as one, and here they stay apart"},
    {"--moe-single-grouped-weight",
     "leave the experts to the scalar optimizer, and here Muon takes each"}};

const UpdateRule& read_rule(const Flags& flags, const MeshShape& mesh, Findings& findings) {
  const std::string name = flags.text("--optimizer");
  if (!name.ends_with("muon")) {
    findings.idle_without("--optimizer muon", {"--muon-scalar-optimizer", "--muon-tp-mode"});
    return *find_update_rule(name);
  }
  const bool split = mesh.tp > 1 || mesh.experts.value_or(ExpertGrid()).tp > 1;
  if (split && flags.text("--muon-tp-mode") == "blockwise") {
    findings.problem(
        "--muon-tp-mode blockwise would make the result depend on the layout; remove it, and Muon "
        "takes whole matrices");
  }
  for (const auto& [flag, effect] : kJoinedForMuon) {
    if (flags.has(flag))
      findings.problem("with --optimizer {}, {} makes Megatron {}; remove it", name, flag, effect);
  }
  return *find_update_rule(flags.text("--muon-scalar-optimizer") == "lion" ? "muon_lion" : "muon");
}

void read_vocabulary_rates(LrScheduleConfig& config, const Flags& flags, Findings& findings) {
  config.vocabulary_max_lr = flags.real("--decoupled-lr");
  if (!config.vocabulary_max_lr)
    return findings.idle_without("--decoupled-lr", {"--decoupled-min-lr"});
  config.vocabulary_min_lr = flags.real("--decoupled-min-lr");
  const std::string_view floor = config.vocabulary_min_lr ? "--decoupled-min-lr" : "--min-lr";
  for (const std::string_view flag : {floor, std::string_view("--lr-warmup-init")}) {
    if (*flags.real(flag) <= *config.vocabulary_max_lr) continue;
    findings.problem("{} {} is above --decoupled-lr {}", flag, *flags.real(flag),
                     *config.vocabulary_max_lr);
  }
}

void read_rates(LrScheduleConfig& config, const Flags& flags, const DeepSpeedFile& deepspeed,
                Findings& findings) {
  constexpr std::string_view kKey = "optimizer.params.lr";
  config.min_lr = *flags.real("--min-lr");
  config.initial_lr = *flags.real("--lr-warmup-init");
  if (flags.has("--lr")) {
    config.max_lr = flag_wins(flags, "--lr", deepspeed, kKey, findings);
  } else if (const auto filed = deepspeed.real(kKey)) {
    config.max_lr = *filed;
    findings.note("--lr is not given, so it is {}, from {}", *filed, deepspeed.place(kKey));
  } else {
    if (!flags.has("--skip-train")) findings.missing("--lr");
    return;
  }
  for (const std::string_view flag : {"--min-lr", "--lr-warmup-init"}) {
    const double rate = *flags.real(flag);
    if (rate > config.max_lr) findings.problem("{} {} is above --lr {}", flag, rate, config.max_lr);
  }
}

/// A length that has one flag in iterations and one in samples; only the run's own unit will do.
std::optional<int64_t> read_samples(const Flags& flags, std::string_view stem,
                                    const RunSchedule& run, Findings& findings) {
  const std::string_view unit = run.train_samples ? "samples" : "iters";
  const std::string own = fmt::format("{}-{}", stem, unit);
  const std::string other = fmt::format("{}-{}", stem, run.train_samples ? "iters" : "samples");
  const std::string length = flags.has("--epochs") ? "--epochs" : fmt::format("--train-{}", unit);
  if (flags.integer(other).value_or(0) != 0 && flags.has(length)) {
    findings.problem("{} does not go with {}; use {}", other, length, own);
  }
  if (!flags.has(own)) return std::nullopt;
  return run.train_samples ? *flags.integer(own) : run.samples_in(*flags.integer(own));
}

void read_token_lengths(LrScheduleConfig& config, const Flags& flags, int64_t run_tokens,
                        Findings& findings) {
  config.warmup_tokens = flags.integer("--lr-warmup-tokens");
  if (!flags.has("--lr-decay-tokens")) {
    if (config.warmup_tokens) findings.missing("--lr-decay-tokens", "--lr-warmup-tokens needs it");
    return;
  }
  config.decay_tokens = flags.integer("--lr-decay-tokens");
  if (!config.decay_tokens) {
    config.decay_tokens = run_tokens;
    findings.warn(
        "--lr-decay-tokens has no value. The likely cause is a shell variable left empty: bash "
        "cannot compute with numbers that have underscores, as in $((1_000 * 1024)). The rate "
        "decays over the run's samples x --seq-length, {} tokens",
        run_tokens);
  }
  if (config.style == DecayStyle::wsd) {
    findings.problem("--lr-decay-style WSD cannot count in tokens; remove --lr-decay-tokens");
  }
  if (config.warmup_tokens && config.warmup_samples > 0) {
    findings.problem(
        "--lr-warmup-tokens and a warm-up in steps or samples are both given; keep one");
  }
  if (config.warmup_tokens.value_or(0) > 0 && config.warmup_tokens >= config.decay_tokens) {
    findings.problem("--lr-warmup-tokens {} must be below --lr-decay-tokens {}",
                     *config.warmup_tokens, *config.decay_tokens);
  }
}

void read_lengths(LrScheduleConfig& config, const Flags& flags, const RunSchedule& run,
                  Findings& findings) {
  const std::string_view unit = run.train_samples ? "samples" : "iters";
  const int64_t run_samples = run.requested_samples()[0];
  const auto decay = read_samples(flags, "--lr-decay", run, findings);
  const int64_t warmup = read_samples(flags, "--lr-warmup", run, findings).value_or(0);
  auto wsd = read_samples(flags, "--lr-wsd-decay", run, findings);
  if (wsd && run.train_iters) {  // Its steps are the last ones, whose batches may be other.
    const int64_t end = flags.integer("--lr-decay-iters").value_or(*run.train_iters);
    const int64_t start = end - *flags.integer("--lr-wsd-decay-iters");
    if (start >= 0) wsd = run.samples_in(end) - run.samples_in(start);
  }
  config.decay_samples = decay.value_or(run_samples);
  config.weight_decay_samples = run_samples;
  config.warmup_samples = static_cast<double>(warmup);
  if (const auto fraction = flags.real("--lr-warmup-fraction")) {
    config.warmup_samples = *fraction * static_cast<double>(config.decay_samples);
    if (warmup > 0) {
      findings.problem("--lr-warmup-fraction and --lr-warmup-{} exclude each other; keep one",
                       unit);
    }
  }
  read_token_lengths(config, flags, run_samples * run.seq_length, findings);

  if (decay && !config.decay_tokens && warmup >= *decay) {
    findings.problem("--lr-warmup-{0} must be below --lr-decay-{0}", unit);
  } else if (warmup > 0 && warmup >= run_samples) {
    findings.warn("--lr-warmup-{0} is not below --train-{0}, so the run ends during warm-up", unit);
  }
  if (config.style != DecayStyle::wsd) {
    findings.idle_without("--lr-decay-style WSD", {"--lr-wsd-decay-iters", "--lr-wsd-decay-samples",
                                                   "--lr-wsd-decay-style"});
  } else if (!wsd) {
    findings.missing(fmt::format("--lr-wsd-decay-{}", unit), "--lr-decay-style WSD needs it");
  } else if (run_samples > 0 && *wsd > config.decay_samples) {
    findings.problem(
        "--lr-wsd-decay-{0} is longer than the whole decay; lower it, or raise "
        "--lr-decay-{0}",
        unit);
  } else {
    config.wsd_decay_samples = *wsd;
    config.wsd_style = flags.choice<WsdDecayStyle>("--lr-wsd-decay-style");
  }
}

void read_weight_decay(LrScheduleConfig& config, const Flags& flags, const DeepSpeedFile& deepspeed,
                       Findings& findings) {
  config.weight_decay_style = flags.choice<WeightDecayStyle>("--weight-decay-incr-style");
  const bool grows = config.weight_decay_style != WeightDecayStyle::constant;
  const double fixed =
      flag_wins(flags, "--weight-decay", deepspeed, "optimizer.params.weight_decay", findings);
  config.start_weight_decay = flags.real("--start-weight-decay").value_or(fixed);
  config.end_weight_decay = flags.real("--end-weight-decay").value_or(fixed);
  for (const std::string_view flag : {"--start-weight-decay", "--end-weight-decay"}) {
    if (grows && !flags.has(flag)) findings.missing(flag, "--weight-decay-incr-style needs it");
    if (!grows && flags.has(flag)) {
      findings.problem("{} needs --weight-decay-incr-style linear or cosine", flag);
    }
  }
  if (grows && config.start_weight_decay > config.end_weight_decay) {
    findings.problem("--start-weight-decay {} is above --end-weight-decay {}",
                     config.start_weight_decay, config.end_weight_decay);
  }
}

}  // namespace

OptimizerConfig read_optimizer(const Flags& flags, const DeepSpeedFile& deepspeed,
                               const MeshShape& mesh, Findings& findings) {
  constexpr std::string_view kClipping = "gradient_clipping";
  const UpdateRule* chosen = &read_rule(flags, mesh, findings);
  if (constexpr std::string_view kType = "optimizer.type";
      chosen->name != "adam" && !deepspeed.text(kType).empty()) {
    findings.problem("--optimizer is {}, but {} is {}; remove one", chosen->name,
                     deepspeed.place(kType), deepspeed.text(kType));
  }
  std::vector<double> settings;
  settings.reserve(chosen->flags.size());
  for (const std::string_view flag : chosen->flags)
    settings.push_back(read_rule_setting(flags, flag, deepspeed, findings));
  std::set<std::string_view> seen(chosen->flags.begin(), chosen->flags.end());
  for (const UpdateRule& rule : update_rules()) {
    for (const std::string_view flag : rule.flags) {
      if (seen.insert(flag).second)
        findings.idle_without(fmt::format("--optimizer {}", rule.name), {flag});
    }
  }
  return {.rule = chosen,
          .settings = std::move(settings),
          .clip_norm = *deepspeed.over_flag("--clip-grad", kClipping, findings)};
}

LrScheduleConfig read_learning_rate(const Flags& flags, const DeepSpeedFile& deepspeed,
                                    const RunSchedule& run, Findings& findings) {
  LrScheduleConfig config{.style = flags.choice<DecayStyle>("--lr-decay-style")};
  read_rates(config, flags, deepspeed, findings);
  read_vocabulary_rates(config, flags, findings);
  read_lengths(config, flags, run, findings);
  read_weight_decay(config, flags, deepspeed, findings);
  return config;
}

LossScaleConfig read_loss_scale(const Flags& flags, const DeepSpeedFile& deepspeed, DType dtype,
                                Findings& findings) {
  if (dtype != DType::f16) {
    findings.idle_without("--fp16", {"--loss-scale", "--initial-loss-scale", "--min-loss-scale",
                                     "--loss-scale-window", "--hysteresis"});
    return {};
  }
  const auto setting = [&](std::string_view flag, std::string_view key) {
    return deepspeed.over_flag(flag, key, findings);
  };
  const double fixed = setting("--loss-scale", "fp16.loss_scale").value_or(0);
  if (fixed > 0 && (flags.has("--loss-scale") || !flags.overrides("--initial-loss-scale"))) {
    return {.initial = fixed};
  }

  constexpr std::string_view kPower = "fp16.initial_scale_power";
  LossScaleRule rule = LossScaleRule::megatron;
  std::optional<int64_t> power = deepspeed.integer(kPower);
  if (deepspeed.is_on("fp16.enabled")) {
    const bool zero = zero_stage(flags, deepspeed) > 0;
    rule = zero ? LossScaleRule::deepspeed_zero : LossScaleRule::deepspeed;
    if (!power && !flags.has("--initial-loss-scale")) power = kDeepSpeedScalePower;
  }
  std::optional<double> filed_initial;
  if (power) filed_initial = std::ldexp(1.0, static_cast<int>(*power));
  const LossScaleConfig config{
      .rule = rule,
      .initial = *deepspeed.over_flag("--initial-loss-scale", kPower, filed_initial, findings),
      .minimum = *setting("--min-loss-scale", "fp16.min_loss_scale"),
      .window = static_cast<int64_t>(*setting("--loss-scale-window", "fp16.loss_scale_window")),
      .hysteresis = static_cast<int64_t>(*setting("--hysteresis", "fp16.hysteresis"))};
  if (config.minimum > config.initial) {
    findings.problem("--min-loss-scale {} is above --initial-loss-scale {}", config.minimum,
                     config.initial);
  }
  return config;
}

}  // namespace bevatron

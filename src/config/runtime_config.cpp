#include "config/runtime_config.h"

#include "config/deepspeed_keys.h"
#include "config/execution_settings.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

/// PyTorch's launchers pass -1 for "none".
std::optional<int> count_of(const Flags& flags, std::string_view name) {
  const int64_t value = flags.integer(name).value_or(-1);
  return value < 0 ? std::nullopt : std::optional(static_cast<int>(value));
}

DeviceChoice device_of(const Flags& flags) {
  const std::string name = flags.text("--device");
  if (name == "cpu") return DeviceChoice::cpu;
  return name == "cuda" ? DeviceChoice::cuda : DeviceChoice::automatic;
}

std::string agreed_value(const Flags& flags, const FlagSpec& spec) {
  if (spec.type.kind == ValueKind::toggle) return flags.has(spec.name) ? "given" : "not given";
  std::vector<std::string> words = flags.list(spec.name);
  if (words.empty()) return flags.has(spec.name) ? "given" : "not given";
  for (std::string& word : words) {
    // Hosts may keep a file in different places, but all need one, and a blend's weights count.
    const bool is_weight = words.size() > 1 && parse_real(word);
    if (const auto found = flags.hub_commits().find(word); found != flags.hub_commits().end()) {
      return "commit " + found->second;
    }
    word = spec.type.kind == ValueKind::path && !is_weight ? "PATH"
                                                           : parse_value(spec.type, word).canonical;
  }
  return join_words(words);
}

DeepSpeedFile deepspeed_file_if_readable(const Flags& flags) {
  try {
    Findings reported_elsewhere(flags);
    return read_deepspeed_file(flags, reported_elsewhere);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

LaunchFlags RuntimeConfig::launch() const {
  return {.nproc = nproc,
          .rank = rank,
          .world_size = world_size,
          .local_rank = local_rank,
          .dist_url = dist_url.empty() ? std::nullopt : std::optional(dist_url),
          .timeout_seconds = timeout_seconds};
}

RuntimeConfig runtime_config(const Flags& flags) {
  return {.device = device_of(flags),
          .deterministic = flags.has("--deterministic-mode"),
          .threads = count_of(flags, "--threads").value_or(0),
          .nproc = count_of(flags, "--nproc"),
          .rank = count_of(flags, "--rank"),
          .world_size = count_of(flags, "--world-size"),
          .local_rank = count_of(flags, "--local-rank"),
          .dist_url = flags.text("--dist-url"),
          .timeout_seconds = 60 * *flags.real("--distributed-timeout-minutes")};
}

RuntimeConfig checked_runtime_config(const Flags& flags, const Log& log) {
  Findings findings(flags);
  check_machine(flags, findings);
  findings.finish(log);
  return runtime_config(flags);
}

std::vector<std::pair<std::string, std::string>> agreed_settings(const Flags& flags) {
  std::vector<std::pair<std::string, std::string>> settings;
  for (const FlagSpec& spec : flag_table()) {
    if (spec.treatment == Treatment::honoured && spec.commands.contains(flags.command()) &&
        !spec.per_rank) {
      settings.emplace_back(spec.name, agreed_value(flags, spec));
    }
  }
  const DeepSpeedFile deepspeed = deepspeed_file_if_readable(flags);
  if (!flags.has("--deepspeed_config")) return settings;
  for (const FlagSpec& key : honoured_deepspeed_keys()) {
    settings.emplace_back(fmt::format("{} in --deepspeed_config", key.name),
                          deepspeed.text(key.name));
  }
  return settings;
}

}  // namespace bevatron

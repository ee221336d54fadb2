#include "config/validation_settings.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "config/instruction_settings.h"

namespace bevatron {
namespace {

constexpr std::string_view kSetNamesFlag = "--validation-set-names";
constexpr std::string_view kNumberedFlag = "--multiple-validation-sets";

bool are_distinct(const std::vector<std::string>& names) {
  return std::set(names.begin(), names.end()).size() == names.size();
}

std::vector<std::string> set_numbers(size_t count) {
  std::vector<std::string> names(count);
  for (size_t set = 0; set < count; ++set) names[set] = std::to_string(set);
  return names;
}

/// The files' names, with their folders' where that is needed to tell them apart, or else numbers.
std::vector<std::string> names_of_sets(const std::vector<Path>& prefixes) {
  for (const bool with_folder : {false, true}) {
    std::vector<std::string> names;
    names.reserve(prefixes.size());
    for (const Path& prefix : prefixes) {
      const Path path = (prefix / "").parent_path();
      names.push_back(with_folder ? path.parent_path().filename() / path.filename()
                                  : path.filename());
    }
    if (are_distinct(names)) return names;
  }
  return set_numbers(prefixes.size());
}

}  // namespace

void read_validation(TrainConfig& config, const PretrainingDataConfig& data, const Flags& flags,
                     Findings& findings) {
  const bool has_attachments = config.model.vision || config.model.retro;
  if (flags.has("--full-validation")) {
    if (has_attachments || flags.has("--data-folder")) {
      findings.problem(
          "--full-validation is for text and records; give --eval-iters, and measure all with "
          "`bevatron eval`");
    }
    config.schedule.measured_whole = {false, has_part(data, Part::valid),
                                      has_part(data, Part::test)};
  } else if (flags.has(kNumberedFlag)) {
    findings.problem("{} needs --full-validation; without both, a blend is measured set by set too",
                     kNumberedFlag);
  }
  if (config.model.vision || reads_instructions(flags) || flags.has("--data-folder")) {
    for (const std::string_view flag : {kNumberedFlag, kSetNamesFlag}) {
      if (flags.has(flag))
        findings.problem("{} is for preprocessed text and --sft; remove it", flag);
    }
    return;
  }
  const Blend& own = data.part_blends[static_cast<size_t>(Part::valid)];
  const std::vector<Path>& prefixes = own.prefixes.empty() ? data.blend.prefixes : own.prefixes;
  std::vector<std::string>& names = config.validation_sets;
  if (prefixes.empty()) {
    findings.idle_without("files of validation data", {kNumberedFlag, kSetNamesFlag});
  } else if (flags.has(kSetNamesFlag)) {
    names = flags.list(kSetNamesFlag);
    if (names.size() != prefixes.size() || !are_distinct(names)) {
      findings.problem("{} {}: give each of the {} sets a name of its own", kSetNamesFlag,
                       fmt::join(names, " "), prefixes.size());
    }
  } else if (flags.has(kNumberedFlag)) {
    names = set_numbers(prefixes.size());
  } else if (prefixes.size() > 1) {
    names = names_of_sets(prefixes);
  }
}

}  // namespace bevatron

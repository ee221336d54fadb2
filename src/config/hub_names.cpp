#include "config/hub_names.h"

#include "comm/placement/variables.h"
#include "config/flags/flag_table.h"
#include "formats/hugging_face/reader.h"
#include "hub/fetch.h"

namespace bevatron {
namespace {

std::optional<hub::Name> hub_name_in(std::string_view value, const Flags& flags) {
  Path save;  // Also under the commands that only look at what `train` would do.
  for (const Flags::Given& given : flags.given()) {
    if (given.spec->name == "--save" && !given.values.empty()) save = given.values.front();
  }
  return hub::name_unless_path(value, save);
}

hub::Settings hub_settings() {
  const Environment environment = process_environment();
  hub::Settings settings = hub::read_settings(environment);
  // The process that starts the ranks has just fetched all that they need.
  if (environment.contains(kNprocRankVariable)) settings.offline_by = kNprocRankVariable;
  return settings;
}

hub::Wanted wanted_for(FolderUse use, Command command) {
  if (use != FolderUse::model) return {.weights = use == FolderUse::encoder};
  return {.weights = reads_weights(command), .check = hugging_face::check_supported};
}

}  // namespace

bool reads_weights(Command command) {
  using enum Command;
  return !CommandSet{plan, batches, preprocess, retro}.contains(command);
}

bool is_hub_name(std::string_view value, const Flags& flags) {
  return hub_name_in(value, flags).has_value();
}

Path locate(std::string_view flag, const std::string& value, FolderUse use, Findings& findings) {
  const Flags& flags = findings.flags();
  std::optional<hub::Name> name = hub_name_in(value, flags);
  if (!name) return value;
  // A mistyped flag should not cost a download.
  if (!flags.problems().empty()) findings.finish(Log());
  // Two flags with one name get one commit.
  std::map<std::string, std::string>& commits = flags.hub_commits();
  const bool is_known = commits.contains(value);
  if (is_known) name->revision = commits.at(value);
  const Log log([](std::string_view line) { Log::diagnostics().info("{}", line); },
                [&](std::string_view line) { findings.warn("{}", line); });
  try {
    const hub::Snapshot snapshot =
        hub::fetch(*name, wanted_for(use, flags.command()), hub_settings(), log);
    if (!is_known) findings.note("{} is at commit {}", value, snapshot.commit);
    commits[value] = snapshot.commit;
    return snapshot.folder;
  } catch (const std::runtime_error& error) {
    const std::string text = fmt::format(
        "{}{}{} does not exist as a path, and cannot be taken from the Hugging Face hub: {}", flag,
        flag.empty() ? "" : " ", value, error.what());
    // A plan is often made where the files are not, and then goes by the flags.
    const bool can_do_without =
        flags.command() == Command::plan && (use != FolderUse::model || flags.has("--num-layers"));
    if (!can_do_without) findings.stop(text);
    findings.warn("{}", text);
    return value;
  }
}

std::optional<std::string> pinned_name(std::string_view flag, const std::string& value,
                                       const Flags& flags) {
  const std::optional<hub::Name> name = hub_name_in(value, flags);
  if (!name) return std::nullopt;
  if (Findings findings(flags); !flags.hub_commits().contains(value)) {
    locate(flag, value, FolderUse::tokenizer, findings);
  }
  return name->repository + "@" + flags.hub_commits().at(value);
}

}  // namespace bevatron

#include "cli/config/loading.h"

namespace bevatron {
namespace {

std::string nothing_in(std::string_view flag, const Path& folder) {
  std::error_code ignored;
  return fmt::format(
      "{} {} {}", flag, folder.string(),
      std::filesystem::exists(folder, ignored) ? "holds no checkpoint" : "does not exist");
}

constexpr std::string_view kWhatLoads =
    "name a folder that training saved to, a Megatron checkpoint or a Hugging Face model";

}  // namespace

Source open_source(const Path& folder, Findings& findings, const Log& log) {
  Source source;
  std::string first_damage;
  try {
    source.candidates = find_checkpoints(folder, log);
    while (!source.checkpoint && !source.candidates.empty()) {
      try {
        source.checkpoint = open_checkpoint(source.candidates.front(), log);
      } catch (const DamagedCheckpoint& damage) {
        if (first_damage.empty()) first_damage = damage.what();
        source.candidates.erase(source.candidates.begin());
        if (!source.candidates.empty()) {
          log.warn("{}; trying {}", damage.what(), source.candidates.front().string());
        }
      }
    }
  } catch (const Error& error) {
    findings.stop(error.what());
  }
  if (!source.checkpoint && !first_damage.empty()) {
    findings.stop(
        fmt::format("no checkpoint in {} can be used: {}. Restore one, or name another "
                    "folder",
                    folder.string(), first_damage));
  }
  return source;
}

Source read_required_source(const Flags& flags, Findings& findings, const Log& log) {
  if (!flags.has("--load")) {
    findings.missing("--load", kWhatLoads);
    findings.finish(log);
  }
  const Path folder = flags.text("--load");
  Source source = open_source(folder, findings, log);
  if (!source.checkpoint) {
    findings.stop(fmt::format("{}; {}", nothing_in("--load", folder), kWhatLoads));
  }
  return source;
}

Source read_training_source(const Flags& flags, Findings& findings, const Log& log) {
  const Path folder = flags.text("--load");
  Source source = folder.empty() ? Source{} : open_source(folder, findings, log);
  if (source.checkpoint) return source;
  const Path wanted =
      flags.text(flags.has("--pretrained-checkpoint") ? "--pretrained-checkpoint" : "--load");
  const bool demanded = flags.has("--pretrained-checkpoint") || flags.has("--finetune") ||
                        flags.has("--exit-on-missing-checkpoint");
  if (flags.command() == Command::plan && demanded && !wanted.empty()) {
    source = open_source(wanted, findings, log);
    source.pretrained = source.checkpoint != nullptr;
    if (!source.checkpoint) {
      findings.warn("there is no checkpoint in {}, so the model is the one that the flags describe",
                    wanted.string());
    }
    return source;
  }
  if (folder == "none" && flags.has("--patch-tokenizer-type")) {
    findings.stop(fmt::format(
        "--load none is no folder, so there are neither weights nor a tokenizer; {}", kWhatLoads));
  }

  if (const Path pretrained = flags.text("--pretrained-checkpoint"); !pretrained.empty()) {
    source = open_source(pretrained, findings, log);
    if (!source.checkpoint) {
      findings.stop(
          fmt::format("{}; {}", nothing_in("--pretrained-checkpoint", pretrained), kWhatLoads));
    }
    source.pretrained = true;
    return source;
  }
  for (const std::string_view demand : {"--finetune", "--exit-on-missing-checkpoint"}) {
    if (!flags.has(demand)) continue;
    if (folder.empty()) {
      findings.missing("--load", fmt::format("{} needs a checkpoint to start from", demand));
    } else {
      findings.stop(fmt::format("{}, and {} needs one; {}", nothing_in("--load", folder), demand,
                                kWhatLoads));
    }
  }
  if (!folder.empty() && flags.command() == Command::train) {
    findings.warn("{}, so training starts from random weights", nothing_in("--load", folder));
  }
  return source;
}

LoadConfig read_load_config(const Flags& flags, const Source& source, Findings& findings) {
  constexpr std::string_view kUseGiven = "--override-opt_param-scheduler";
  constexpr std::string_view kUseSaved = "--use-checkpoint-opt_param-scheduler";
  findings.at_most_one_of({kUseGiven, kUseSaved});
  LoadConfig load{.candidates = source.candidates,
                  .weights_only = source.pretrained || flags.has("--finetune"),
                  .optimizer = !flags.has("--no-load-optim"),
                  .random_state = !flags.has("--no-load-rng")};
  if (flags.has(kUseGiven)) load.schedule_conflict = ScheduleConflict::use_given;
  if (flags.has(kUseSaved)) load.schedule_conflict = ScheduleConflict::use_saved;
  return load;
}

}  // namespace bevatron

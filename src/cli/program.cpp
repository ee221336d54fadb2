#include "cli/program.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <new>

#include "base/error.h"
#include "base/standard_output.h"
#include "cli/commands/commands.h"
#include "cli/version.h"
#include "config/flags/help.h"
#include "config/flags/words.h"
#include "config/retro_project.h"
#include "config/traps.h"
#include "data/io/mapped_inputs.h"
#include "launch/shim.h"

namespace bevatron {
namespace {

constexpr int kFailed = 1;
constexpr int kBadFlags = 2;

Command command_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const CommandSpec& spec : kCommands) {
    if (spec.name == name) return spec.command;
    names.push_back(spec.name);
  }
  if (name.starts_with('-')) {
    fail<UsageError>(
        "a command must come before {0}, as in `bevatron train {0}`; see "
        "`bevatron --help`",
        name);
  }
  const std::string guess = did_you_mean(name, names);
  fail<UsageError>("unknown command '{}'{} `bevatron --help` lists them all", name,
                   guess.empty() ? ";" : guess);
}

int run_command(const Flags& flags) {
  switch (flags.command()) {
    case Command::preprocess: return run_preprocess(flags);
    case Command::train: return run_train(flags);
    case Command::finetune: return run_finetune(flags);
    case Command::plan: return run_plan(flags);
    case Command::batches: return run_batches(flags);
    case Command::eval: return run_eval(flags);
    case Command::generate: return run_generate(flags);
    case Command::chat: return run_chat(flags);
    case Command::serve: return run_serve(flags);
    case Command::convert: return run_convert(flags);
    case Command::inspect: return run_inspect(flags);
    case Command::retro: return run_retro(flags);
    case Command::selftest: return run_selftest(flags);
    case Command::run: return run_script(flags.words());
    case Command::report: return run_report(flags);
    case Command::completion: return run_completion(flags.words());
  }
  return kFailed;
}

/// A plan only lists them, and a script's own flags are not known yet.
void refuse_placeholders(const Flags& flags) {
  if (flags.command() == Command::plan || flags.command() == Command::run) return;
  const std::vector<std::string> faults = placeholder_faults(flags);
  if (!faults.empty()) throw UsageError(join_words(faults, "\n  "));
}

bool asks_for_help(std::string_view word) {
  return word == "--help" || word == "-h" || word == "--help-all";
}

std::string help_on(const std::vector<std::string>& topics) {
  if (topics.empty() || asks_for_help(topics[0])) return program_help();
  return topics[0] == "--markdown" ? flag_reference() : command_help(command_named(topics[0]));
}

int dispatch(std::vector<std::string> words) {
  if (words.empty()) fail<UsageError>("no command is given\n\n{}", program_help());
  const std::string first = words.front();
  words.erase(words.begin());
  if (first == "--version") {
    print_result(version_report());
  } else if (first == "help" || asks_for_help(first)) {
    print_result(help_on(words));
  } else if (first != "run" && std::ranges::count(words, "--help-all") > 0) {
    print_result(complete_help(command_named(first)));
  } else if (first != "run" &&
             std::ranges::any_of(words, asks_for_help)) {  // A script may take -h.
    print_result(help_on({first}));
  } else {
    const Flags flags(command_named(first), std::move(words));
    refuse_placeholders(flags);
    return run_command(with_project_flags(flags, Log::diagnostics()));
  }
  return 0;
}

int report(const char* message, int status) {
  std::fprintf(stderr, "error: %s\n", message);
  return status;
}

}  // namespace

int run_program(std::string_view name, std::vector<std::string> words) {
  // A closed pipe or a file-size limit must not kill a run that could still save or tidy up.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  name_files_that_fault();
  try {
    const std::string called = Path(name).filename();
    const int status = is_shim(called) ? run_shim(called, words) : dispatch(std::move(words));
    if (status == 0) check_standard_output();
    return status;
  } catch (const OutputClosed&) {
    return 0;
  } catch (const UsageError& error) {
    return report(error.what(), kBadFlags);
  } catch (const std::bad_alloc&) {
    return report("out of memory; lower the batch or model size, or free some", kFailed);
  } catch (const std::exception& error) {
    return report(error.what(), kFailed);
  }
}

}  // namespace bevatron

#include <algorithm>

#include "base/error.h"
#include "base/standard_output.h"
#include "cli/commands/commands.h"
#include "comm/placement/launchers.h"
#include "config/flags/help.h"
#include "config/flags/words.h"
#include "launch/python_call.h"
#include "launch/script.h"
#include "launch/shim.h"
#include "launch/supervisor.h"
#include "launch/undo.h"

namespace bevatron {
namespace {

/// One task of a real srun or mpirun. On a host that cannot see the session, it makes its own.
int run_task(const RunOptions& options) {
  if (const std::optional<Session> session = Session::at(*options.task_of)) {
    session->report(Report::Kind::task_joined);
    become(task_program(*session, options.command, process_environment()));
  }
  const OwnedSession session(options, shims_for(join_words(options.command)));
  const ScriptOutcome outcome =
      supervise(session, task_program(session, options.command, process_environment()), true);
  return outcome.trainer_status.value_or(*outcome.script_status);
}

/// Under `mpirun bevatron run --plan`, one plan is enough.
bool is_further_task() {
  const Claim claim = read_launcher(process_environment());
  return (claim.launcher == "mpirun" || claim.launcher == "srun") && claim.rank->value > 0;
}

int report_no_trainer(const LaunchScript& script, const RunOptions& options,
                      const ScriptOutcome& outcome) {
  const int status = *outcome.script_status;
  std::string hints = script.hints();
  if (!outcome.passed_on.empty()) {
    hints += fmt::format(
        "\n  {} was left to the real Python; if it takes Megatron's flags, name it with "
        "--entry-point",
        join_words(outcome.passed_on, ", "));
  }
  fmt::print(stderr, "error: {} ended with status {} and called no entry point ({}){}\n",
             options.command[0], status, known_entry_points(), hints);
  return status != 0 ? status : 1;
}

}  // namespace

int run_script(const std::vector<std::string>& words) {
  const RunOptions options = read_run_options(words);
  if (options.help) {
    print_result(command_help(Command::run));
    return 0;
  }
  if (options.command.empty()) {
    fail<UsageError>("no script is given; write bevatron run {}", spec_of(Command::run).arguments);
  }
  if (options.task_of) return run_task(options);
  if (!options.trains() && is_further_task()) return 0;

  const LaunchScript script(options.command[0]);
  const OwnedSession session(options, shims_for(script.text()));
  const Log log = session.log();
  for (const std::string_view option : {"--plan", "--set", "--unset"}) {
    if (std::ranges::count(options.command, option) == 0) continue;
    log.warn("{} comes after {}, so it goes to the script; bevatron's options go before the name",
             option, options.command[0]);
  }
  const ScriptOutcome outcome =
      supervise(session, script.program(session, options, log), options.trains());
  restore_emptied_files(session, Log::diagnostics());
  if (!outcome.trainer_status) {
    return outcome.was_stopped ? *outcome.script_status
                               : report_no_trainer(script, options, outcome);
  }
  if (*outcome.trainer_status == 0 && outcome.script_status.value_or(0) != 0 &&
      !outcome.was_stopped) {
    Log::diagnostics().warn("training went well, but {} then ended with status {}",
                            options.command[0], *outcome.script_status);
  }
  return *outcome.trainer_status;
}

}  // namespace bevatron

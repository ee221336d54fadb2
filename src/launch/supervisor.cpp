#include "launch/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "base/standard_output.h"
#include "config/flags/value_type.h"

namespace bevatron {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

/// How long something that the script has left in the background may take to start a trainer.
constexpr std::chrono::seconds kBackgroundGrace{3};

bool has_children() {
  siginfo_t details{};
  return ::waitid(P_ALL, 0, &details, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/// The state of a script's trainers and launchers, as the journal tells it.
class Ledger {
 public:
  explicit Ledger(const Session& session) : session_(session) {}

  void catch_up() {
    // In this order, so that one which has just ended is not taken for killed.
    std::vector<std::string> gone;
    for (const auto& [sender, kind] : running_) {
      const std::optional<pid_t> process = local_process(sender);
      if (process && ::kill(*process, 0) != 0) gone.push_back(sender);
    }
    for (const Report& report : session_.read_reports(offset_)) take(report);
    for (const std::string& sender : gone) {
      if (!running_.contains(sender)) continue;
      if (trainer_status_.value_or(0) == 0) std::fputs("error: the trainer was killed\n", stderr);
      end(sender, 1);
    }
  }

  /// Those on other hosts end with the launcher that started them.
  bool is_busy() const {
    return std::ranges::any_of(
        running_, [](const auto& entry) { return local_process(entry.first).has_value(); });
  }

  /// Launchers kill their tasks when told to stop, so they get the signal only if no rank here can
  /// take it.
  void signal(int number) const {
    for (const auto kind : {Report::Kind::trainer_started, Report::Kind::launcher_started}) {
      bool delivered = false;
      for (const auto& [sender, its_kind] : running_) {
        const std::optional<pid_t> process = local_process(sender);
        if (its_kind == kind && process) delivered |= ::kill(*process, number) == 0;
      }
      if (delivered) return;
    }
  }

  std::optional<int> status() const {
    if (trainer_status_.value_or(0) != 0) return trainer_status_;
    // Trainers on hosts that cannot see the journal are known only through their launcher.
    const bool launcher_tells = launcher_status_ && (*launcher_status_ != 0 || !task_joined_);
    return launcher_tells ? launcher_status_ : trainer_status_;
  }

  const std::optional<std::string>& result() const { return result_; }
  const Words& passed_on() const { return passed_on_; }

 private:
  void take(const Report& report) {
    using enum Report::Kind;
    switch (report.kind) {
      case message: std::fputs(report.text.c_str(), stderr); break;
      case result: result_ = result_.value_or(report.text); break;
      case trainer_started: launcher_status_.reset(); [[fallthrough]];
      case launcher_started: running_[report.sender] = report.kind; break;
      case ended:
        end(report.sender, static_cast<int>(parse_integer(report.text).value_or(1)));
        break;
      case task_joined: task_joined_ = true; break;
      case passed_on:
        if (std::ranges::count(passed_on_, report.text) == 0) passed_on_.push_back(report.text);
        break;
    }
  }

  void end(const std::string& sender, int status) {
    const auto entry = running_.extract(sender);
    if (!entry) return;
    if (entry.mapped() == Report::Kind::launcher_started) {
      launcher_status_ = status;
    } else if (trainer_status_.value_or(0) == 0) {
      trainer_status_ = status;
    }
  }

  const Session& session_;
  int64_t offset_ = 0;
  std::map<std::string, Report::Kind> running_;
  std::optional<int> trainer_status_;
  std::optional<int> launcher_status_;  // The last one's.
  bool task_joined_ = false;
  std::optional<std::string> result_;
  Words passed_on_;
};

/// Gives the script's traps a moment to tidy up.
void end_group(ChildProcesses& children, pid_t leader) {
  ::kill(-leader, SIGTERM);
  for (const auto deadline = Clock::now() + kBackgroundGrace;
       !children.empty() && Clock::now() < deadline; children.reap()) {
    children.await(milliseconds(20));
  }
}

}  // namespace

ScriptOutcome supervise(const Session& session, Program script, bool trains) {
  const File nothing = File::open_for_reading("/dev/null");
  if (!trains) {
    script.input = nothing.descriptor();
    script.output = STDERR_FILENO;
    script.leads_group = true;
  }
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // To see what the script leaves in the background.
  ChildProcesses children;
  const pid_t leader = children.start(0, script);
  Ledger ledger(session);
  ScriptOutcome outcome;
  for (auto last_busy = Clock::now();;) {
    const ChildProcesses::Request request = children.await(milliseconds(trains ? 100 : 10));
    for (const ChildProcesses::Ending& ending : children.reap()) {
      outcome.script_status = ending.signal != 0 ? 128 + ending.signal : ending.status;
    }
    const bool has_descendants = has_children();
    ledger.catch_up();
    if (request.signal != 0) {
      outcome.was_stopped = true;
      if (!trains) outcome.script_status = 128 + request.signal;
      if (!request.from_terminal) {
        ledger.signal(request.signal);
        children.signal_all(request.signal);
      }
    }
    if (!trains && (ledger.status() || outcome.was_stopped)) break;
    if (!children.empty() || ledger.is_busy()) {
      last_busy = Clock::now();
    } else if (!has_descendants || outcome.was_stopped ||
               Clock::now() > last_busy + kBackgroundGrace) {
      break;
    }
  }
  if (!trains) end_group(children, leader);
  if (ledger.result()) print_result(*ledger.result());
  outcome.trainer_status = ledger.status();
  outcome.passed_on = ledger.passed_on();
  return outcome;
}

}  // namespace bevatron

#include "comm/child_processes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "base/error.h"
#include "comm/control/membership.h"
#include "comm/stop_signals.h"

namespace bevatron {
namespace {

std::vector<char*> pointers_to(std::span<const std::string> strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Path own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

void become(const Program& program) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : program.environment) {
    variables.push_back(fmt::format("{}={}", name, value));
  }
  if (program.leads_group) ::setpgid(0, 0);
  if (program.input >= 0) ::dup2(program.input, STDIN_FILENO);
  if (program.output >= 0) ::dup2(program.output, STDOUT_FILENO);
  if (program.errors >= 0) ::dup2(program.errors, STDERR_FILENO);
  // bevatron ignores these, and an ignored signal would stay so in the other program.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_DFL);
  ::execve(program.file.c_str(), pointers_to(program.arguments).data(),
           pointers_to(variables).data());
  fail("cannot run {}: {}", program.file.string(), system_message(errno));
}

ChildProcesses::ChildProcesses() : awaited_(stop_signals()) {
  sigaddset(&awaited_, SIGCHLD);
  std::signal(SIGCHLD, SIG_DFL);  // Where it is ignored, exit statuses are thrown away.
  pthread_sigmask(SIG_BLOCK, &awaited_, &original_mask_);
}

ChildProcesses::~ChildProcesses() {
  signal_all(SIGKILL);
  for (const auto& [process, label] : running_) ::waitpid(process, nullptr, 0);
  // A request to stop that comes this late must not replace the job's status.
  const timespec no_time{};
  while (::sigtimedwait(&awaited_, nullptr, &no_time) > 0) continue;
  pthread_sigmask(SIG_SETMASK, &original_mask_, nullptr);
}

pid_t ChildProcesses::start(int label, const Program& program) {
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) fail("cannot start {}: {}", program.file.string(), system_message(errno));
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(1);  // It died before that took effect.
    pthread_sigmask(SIG_SETMASK, &original_mask_, nullptr);
    try {
      become(program);
    } catch (const std::exception& error) {
      print_error(error.what());
    }
    ::_exit(1);
  }
  running_[child] = label;
  return child;
}

ChildProcesses::Request ChildProcesses::await(std::chrono::milliseconds patience) {
  const timespec limit{patience.count() / 1000, patience.count() % 1000 * 1'000'000};
  siginfo_t details{};
  const int signal = ::sigtimedwait(&awaited_, &details, &limit);
  if (signal <= 0 || signal == SIGCHLD) return {};
  // The kernel sends Ctrl-C to the whole group, but a hang-up to the session's leader alone.
  return {signal, signal == SIGINT && details.si_code == SI_KERNEL};
}

std::vector<ChildProcesses::Ending> ChildProcesses::reap() {
  std::vector<Ending> endings;
  int how = 0;
  for (pid_t process = 0; (process = ::waitpid(-1, &how, WNOHANG)) > 0;) {
    const auto child = running_.extract(process);
    if (!child) continue;  // An adopted orphan.
    endings.push_back({child.mapped(), WEXITSTATUS(how), WIFSIGNALED(how) ? WTERMSIG(how) : 0});
  }
  return endings;
}

void ChildProcesses::signal_all(int signal) const {
  for (const auto& [process, label] : running_) ::kill(process, signal);
}

int wait_for_ranks(ChildProcesses& ranks, const std::function<void(std::string_view)>& report,
                   const std::function<void()>& tend) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kGrace{3};
  int status = 0;
  bool reported_signal = false;
  for (auto deadline = Clock::time_point::max(); !ranks.empty() && Clock::now() < deadline;) {
    const ChildProcesses::Request request = ranks.await(std::chrono::milliseconds(200));
    if (request.signal != 0 && !request.from_terminal) ranks.signal_all(request.signal);
    const std::vector<ChildProcesses::Ending> endings = ranks.reap();
    if (tend) tend();
    for (const ChildProcesses::Ending& ending : endings) {
      if (ending.signal != 0 && !std::exchange(reported_signal, true)) {
        report(fmt::format("rank {} was ended by signal {} ({})", ending.label, ending.signal,
                           ::strsignal(ending.signal)));
      }
      if (status != 0) continue;
      status = ending.signal != 0 ? 1 : ending.status;
      if (status != 0) deadline = Clock::now() + kGrace;
    }
  }
  return status;
}

}  // namespace bevatron

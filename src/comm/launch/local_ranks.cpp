#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <random>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "comm/control/membership.h"
#include "comm/launch.h"
#include "comm/launch/variables.h"

namespace bevatron {
namespace {

using Clock = std::chrono::steady_clock;

/// After one rank has failed, how long the others have to end by themselves.
constexpr std::chrono::seconds kGrace{3};

std::vector<char*> pointers_to(std::span<const std::string> strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

/// The ranks' processes. While it lives, the signals that concern them wait to be taken in turn.
class LocalRanks {
 public:
  LocalRanks() {
    sigemptyset(&awaited_);
    for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGUSR1}) sigaddset(&awaited_, signal);
    std::signal(SIGCHLD, SIG_DFL);  // Where it is ignored, exit statuses are thrown away.
    pthread_sigmask(SIG_BLOCK, &awaited_, &original_mask_);
  }
  LocalRanks(const LocalRanks&) = delete;
  LocalRanks& operator=(const LocalRanks&) = delete;

  ~LocalRanks() {
    signal_all(SIGKILL);
    for (const auto& [process, rank] : running_) ::waitpid(process, nullptr, 0);
    // A request to stop that comes this late must not replace the job's status.
    const timespec no_time{};
    while (::sigtimedwait(&awaited_, nullptr, &no_time) > 0) continue;
    pthread_sigmask(SIG_SETMASK, &original_mask_, nullptr);
  }

  void start(int rank, const Path& program, std::span<const std::string> arguments,
             const Environment& environment) {
    std::vector<std::string> variables;
    for (const auto& [name, value] : environment) {
      variables.push_back(fmt::format("{}={}", name, value));
    }
    const std::vector<char*> argv = pointers_to(arguments);
    const std::vector<char*> envp = pointers_to(variables);
    const pid_t parent = ::getpid();
    const pid_t child = ::fork();
    if (child < 0) fail("cannot start rank {}: {}", rank, system_message(errno));
    if (child == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (::getppid() != parent) ::_exit(1);  // It died before that took effect.
      pthread_sigmask(SIG_SETMASK, &original_mask_, nullptr);
      ::execve(program.c_str(), argv.data(), envp.data());
      print_error(fmt::format("cannot run {}: {}", program.string(), system_message(errno)));
      ::_exit(1);
    }
    running_[child] = rank;
  }

  int wait() {
    while (!running_.empty() && Clock::now() < deadline_) {
      const timespec patience{.tv_nsec = 200'000'000};
      siginfo_t details{};
      const int signal = ::sigtimedwait(&awaited_, &details, &patience);
      // The terminal sends its interrupt to the ranks as well, and they should get it only once.
      if (signal > 0 && signal != SIGCHLD && details.si_code != SI_KERNEL) signal_all(signal);
      std::erase_if(running_, [&](const auto& entry) { return reap(entry.first, entry.second); });
    }
    return status_;
  }

 private:
  void signal_all(int signal) const {
    for (const auto& [process, rank] : running_) ::kill(process, signal);
  }

  bool reap(pid_t process, int rank) {
    int ending = 0;
    if (::waitpid(process, &ending, WNOHANG) != process) return false;
    if (WIFSIGNALED(ending) && !std::exchange(reported_signal_, true)) {
      print_error(fmt::format("rank {} was ended by signal {} ({})", rank, WTERMSIG(ending),
                              ::strsignal(WTERMSIG(ending))));
    }
    const int status = WIFEXITED(ending) ? WEXITSTATUS(ending) : 1;
    if (status != 0 && status_ == 0) {
      status_ = status;
      deadline_ = Clock::now() + kGrace;
    }
    return true;
  }

  sigset_t awaited_{};
  sigset_t original_mask_{};
  std::map<pid_t, int> running_;  // To its rank.
  int status_ = 0;
  bool reported_signal_ = false;
  Clock::time_point deadline_ = Clock::time_point::max();
};

}  // namespace

int run_local_ranks(int count, std::span<const std::string> arguments) {
  const Path program = std::filesystem::read_symlink("/proc/self/exe");
  Environment environment = process_environment();
  environment[std::string(kNprocJobVariable)] =
      fmt::format("nproc {} {:08x}", ::getpid(), std::random_device()());
  LocalRanks ranks;
  for (int rank = 0; rank < count; ++rank) {
    environment[std::string(kNprocRankVariable)] = std::to_string(rank);
    ranks.start(rank, program, arguments, environment);
  }
  return ranks.wait();
}

}  // namespace bevatron

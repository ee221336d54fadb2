#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "comm/placement.h"

namespace bevatron {

/// What a process is to run.
struct Program {
  Path file;
  std::vector<std::string> arguments;  ///< All of argv.
  Environment environment;
  /// Descriptors that take the place of the standard streams; -1 keeps this process's.
  int input = -1;
  int output = -1;
  int errors = -1;
  bool leads_group = false;
};

/// The file that this process runs.
Path own_executable();

/// Turns this process into `program`. It returns only by throwing.
[[noreturn]] void become(const Program& program);

/// Processes that do not outlive this one, however it ends. While the object lives, the
/// stop_signals() wait to be taken in turn. Make it before starting any thread.
class ChildProcesses {
 public:
  struct Ending {
    int label = 0;
    int status = 0;  ///< Meaningless after a signal.
    int signal = 0;
  };
  struct Request {
    int signal = 0;              ///< 0 if there was none.
    bool from_terminal = false;  ///< Then the whole process group has had it.
  };

  ChildProcesses();
  ChildProcesses(const ChildProcesses&) = delete;
  ChildProcesses& operator=(const ChildProcesses&) = delete;
  /// Kills those that still run.
  ~ChildProcesses();

  pid_t start(int label, const Program& program);
  /// Returns when a signal comes, a child ends or the time is up.
  Request await(std::chrono::milliseconds patience);
  /// The children that have ended since the last call.
  std::vector<Ending> reap();
  void signal_all(int signal) const;
  bool empty() const { return running_.empty(); }

 private:
  sigset_t awaited_{};
  sigset_t original_mask_{};
  std::map<pid_t, int> running_;  // To its label.
};

/// Waits for children that are labelled with their ranks, passes signals on to them, and returns
/// the first status that is not 0. After a failure the others have three seconds to end. `report`
/// is told of a death by signal, and `tend` is called several times a second.
int wait_for_ranks(ChildProcesses& ranks, const std::function<void(std::string_view)>& report,
                   const std::function<void()>& tend = {});

}  // namespace bevatron

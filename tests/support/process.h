#pragma once

#include <sys/types.h>

#include <string>

#include "support/files.h"

namespace bevatron::test {

struct Outcome {
  int status = 0;  ///< The exit status, or 128 plus the signal that ended the process.
  std::string out;
  std::string err;
};

/// A shell command running in its own process group, which ends with this object.
class Process {
 public:
  Process(const std::string& command, const Path& folder);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  /// The shell's process; start the command with `exec` to make it the program's.
  pid_t id() const { return id_; }
  /// Waits until standard output or error contains `text`; false if the time runs out first.
  bool wait_for_output(std::string_view text, double seconds = 60) const;
  /// Fails the test if the command is still running after `seconds`.
  Outcome finish(double seconds = 300);

 private:
  TempFolder streams_;
  pid_t id_ = 0;
};

/// Runs a shell command in `folder`, with the built `bevatron` first on PATH.
Outcome run(const std::string& command, const Path& folder = ".");

}  // namespace bevatron::test

#pragma once

// What `bevatron run` shares with the shims that its script calls: a temporary folder.
//
//   bin/      links to this program, named python, torchrun, srun and so on
//   bash_env  read by every bash; see prelude.bash
//   options   the options of `bevatron run`
//   journal   what the shims tell it, whatever the script does with their output
//   lock      held while it lives
//   undo/     unless it trains, what the script has changed; see undo.bash
//   absent/   stands in for a checkout that the script enters, unless it trains

#include <sys/types.h>

#include <optional>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "comm/placement.h"
#include "launch/run_options.h"

namespace bevatron {

/// One entry of the journal.
struct Report {
  enum class Kind : char {
    message = 'm',  ///< `text` is for the user's standard error.
    result = 'r',   ///< `text` is for standard output.
    trainer_started = 't',
    launcher_started = 'l',  ///< A real srun or mpirun.
    ended = 'e',             ///< `text` is the exit status.
    task_joined = 'j',       ///< A task of that launcher can see the session.
    passed_on = 'p',         ///< The real Python ran the file in `text`.
  };

  Kind kind = Kind::message;
  std::string sender;  ///< Tells processes apart, on any host.
  std::string text;
};

/// The sender's process, if this process can signal it.
std::optional<pid_t> local_process(std::string_view sender);

class Session {
 public:
  /// The session whose script this process belongs to.
  static Session of(const Environment& environment);
  /// Nothing if this host cannot see the folder.
  static std::optional<Session> at(const Path& folder);

  const Path& folder() const { return folder_; }
  RunOptions options() const;
  /// Whether this process's standard error is that of `bevatron run`.
  bool shares_standard_error() const;

  /// Puts the shims in front of the real programs.
  void enter(Environment& environment) const;
  /// Takes them away again.
  void leave(Environment& environment) const;

  void report(Report::Kind kind, std::string_view text = "") const;
  /// Writes to the user's standard error.
  Log log() const;
  /// The entries from byte `offset` on, which it advances.
  std::vector<Report> read_reports(int64_t& offset) const;

 protected:
  explicit Session(Path folder) : folder_(std::move(folder)) {}

 private:
  Path folder_;
};

/// Makes the folder, and removes it again.
class OwnedSession : public Session {
 public:
  OwnedSession(const RunOptions& options, const Words& shims);
  OwnedSession(const OwnedSession&) = delete;
  OwnedSession& operator=(const OwnedSession&) = delete;
  ~OwnedSession();

 private:
  void fill(const RunOptions& options, const Words& shims);

  std::optional<File> lock_;
};

/// Tells a shim that `bevatron run` has ended, however it did.
class OwnerWatch {
 public:
  explicit OwnerWatch(const Session& session);

  /// Never true on a file system whose locks do not reach this host.
  bool is_gone() const { return can_tell_ && is_unlocked(); }

 private:
  bool is_unlocked() const;

  File lock_;
  bool can_tell_;
};

/// The program of that name on the environment's PATH.
std::optional<Path> find_program(std::string_view name, const Environment& environment);

}  // namespace bevatron

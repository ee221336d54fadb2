#include "launch/session.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "comm/child_processes.h"
#include "comm/placement/variables.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"
#include "launch/python_call.h"
#include "launch/shell_words.h"

namespace bevatron {
namespace {

constexpr const char* kFolderVariable = "BEVATRON_RUN";
constexpr const char* kOuterBashEnv = "BEVATRON_RUN_BASH_ENV";
constexpr int64_t kMaxOptionBytes = 1 << 24;

constexpr std::string_view kPrelude =
#include <launch_prelude.inc>
    ;
constexpr std::string_view kUndoPrelude =
#include <launch_undo.inc>
    ;

std::string bash_env(const RunOptions& options) {
  return fmt::format("_bevatron_trains={:d}\n_bevatron_entry_points=({})\n{}{}", options.trains(),
                     join_for_shell(entry_point_names(options.entry_points)),
                     options.trains() ? "" : kUndoPrelude, kPrelude);
}

/// Processes with the same one know each other by the same ids.
std::string process_space() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::error_code ignored;
  return fmt::format("{}/{}/", host.data(),
                     std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string());
}

std::string standard_error_identity() {
  struct stat status{};
  ::fstat(STDERR_FILENO, &status);
  return fmt::format("{}:{}", status.st_dev, status.st_ino);
}

Path make_temporary_folder() {
  const char* parent = std::getenv("TMPDIR");
  std::string name =
      std::filesystem::absolute(parent != nullptr && *parent != 0 ? parent : "/tmp") /
      "bevatron-run-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) {
    fail("cannot make a folder in {}: {}; set TMPDIR to one that can be written to",
         Path(name).parent_path().string(), system_message(errno));
  }
  return name;
}

}  // namespace

std::optional<pid_t> local_process(std::string_view sender) {
  const std::string space = process_space();
  if (!sender.starts_with(space)) return std::nullopt;
  const int64_t process = parse_integer(sender.substr(space.size())).value_or(0);
  return process > 0 ? std::optional(static_cast<pid_t>(process)) : std::nullopt;
}

Session Session::of(const Environment& environment) {
  const auto session = at(text_variable(environment, kFolderVariable).value_or(""));
  if (!session) fail("this shim works only inside a script that `bevatron run` is running");
  return *session;
}

std::optional<Session> Session::at(const Path& folder) {
  if (folder.empty() || ::access((folder / "journal").c_str(), W_OK) != 0) return std::nullopt;
  return Session(folder);
}

RunOptions Session::options() const {
  const Path file = folder_ / "options";
  return read_run_options(split_like_shell(read_file(file, kMaxOptionBytes), file.string()));
}

bool Session::shares_standard_error() const {
  return read_file(folder_ / "standard_error", kMaxOptionBytes) == standard_error_identity();
}

void Session::enter(Environment& environment) const {
  if (const auto outer = text_variable(environment, kFolderVariable)) {
    Session(*outer).leave(environment);
  }
  if (const auto outer = text_variable(environment, "BASH_ENV"))
    environment[kOuterBashEnv] = *outer;
  environment["BASH_ENV"] = folder_ / "bash_env";
  environment[kFolderVariable] = folder_;
  environment["PATH"] = fmt::format("{}:{}", (folder_ / "bin").string(),
                                    text_variable(environment, "PATH").value_or("/usr/bin:/bin"));
}

void Session::leave(Environment& environment) const {
  Words folders;
  for (const std::string_view entry : split_words(environment["PATH"], ":")) {
    if (entry != folder_ / "bin") folders.emplace_back(entry);
  }
  environment["PATH"] = join_words(folders, ":");
  environment.erase(kFolderVariable);
  environment.erase("BASH_ENV");
  if (auto outer = environment.extract(kOuterBashEnv)) environment["BASH_ENV"] = outer.mapped();
}

void Session::report(Report::Kind kind, std::string_view text) const {
  if (!at(folder_)) return;
  // One write to a file that is open for appending, so that entries do not interleave.
  std::string entry =
      fmt::format("{}{}{}\n{}", static_cast<char>(kind), process_space(), ::getpid(), text);
  std::erase(entry, '\0');
  File::open_for_appending(folder_ / "journal").write(entry + '\0');
}

Log Session::log() const {
  const auto writer = [this](std::string_view prefix) {
    return [session = *this, prefix](std::string_view line) {
      const std::string text = fmt::format("{}{}\n", prefix, line);
      if (session.shares_standard_error()) {
        std::fputs(text.c_str(), stderr);  // At once, to stay in order with the trainer's lines.
      } else {
        session.report(Report::Kind::message, text);
      }
    };
  };
  return {writer("bevatron run: "), writer("warning: ")};
}

std::vector<Report> Session::read_reports(int64_t& offset) const {
  // A cleaner of temporary files may have been by, which must not end a long run.
  if (!at(folder_)) return {};
  const File journal = File::open_for_reading(folder_ / "journal");
  std::string text(std::max<int64_t>(journal.size() - offset, 0), '\0');
  journal.read_at(offset, std::as_writable_bytes(std::span(text)));
  text.resize(text.rfind('\0') + 1);
  offset += std::ssize(text);
  std::vector<Report> reports;
  for (const std::string_view entry : split_words(text, std::string_view("\0", 1))) {
    const size_t line_end = entry.find('\n');
    reports.push_back({static_cast<Report::Kind>(entry[0]),
                       std::string(entry.substr(1, line_end - 1)),
                       std::string(entry.substr(line_end + 1))});
  }
  return reports;
}

OwnedSession::OwnedSession(const RunOptions& options, const Words& shims)
    : Session(make_temporary_folder()) {
  try {
    fill(options, shims);
  } catch (const std::exception&) {
    std::error_code ignored;
    std::filesystem::remove_all(folder(), ignored);
    throw;
  }
}

void OwnedSession::fill(const RunOptions& options, const Words& shims) {
  create_folder(folder() / "bin");
  for (const std::string& name : shims) {
    std::filesystem::create_symlink(own_executable(), folder() / "bin" / name);
  }
  File::create(folder() / "bash_env").write(bash_env(options));
  if (!options.trains()) create_folder(folder() / "undo");
  File::create(folder() / "options").write(join_for_shell(options.as_words()));
  File::create(folder() / "standard_error").write(standard_error_identity());
  File::create(folder() / "journal");
  lock_ = File::create(folder() / "lock");
  ::flock(lock_->descriptor(), LOCK_EX);
}

OwnedSession::~OwnedSession() {
  std::error_code ignored;
  std::filesystem::remove_all(folder(), ignored);
}

OwnerWatch::OwnerWatch(const Session& session)
    : lock_(File::open_for_reading(session.folder() / "lock")), can_tell_(!is_unlocked()) {}

bool OwnerWatch::is_unlocked() const { return ::flock(lock_.descriptor(), LOCK_SH | LOCK_NB) == 0; }

std::optional<Path> find_program(std::string_view name, const Environment& environment) {
  if (name.find('/') != std::string_view::npos) return name;
  const std::string folders = text_variable(environment, "PATH").value_or("/usr/bin:/bin");
  for (const std::string_view folder : split_words(folders, ":")) {
    Path file = Path(folder) / name;
    std::error_code ignored;
    if (::access(file.c_str(), X_OK) == 0 && !std::filesystem::is_directory(file, ignored)) {
      return file;
    }
  }
  return std::nullopt;
}

}  // namespace bevatron

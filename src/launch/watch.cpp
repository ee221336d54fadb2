#include "launch/watch.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "base/error.h"

namespace bevatron {
namespace {

/// A pipe that children write to, and that this process empties now and then.
class Tap {
 public:
  Tap() {
    if (::pipe2(ends_.data(), O_CLOEXEC) != 0)
      fail("cannot make a pipe: {}", system_message(errno));
    ::fcntl(ends_[0], F_SETFL, O_NONBLOCK);
  }
  Tap(const Tap&) = delete;
  Tap& operator=(const Tap&) = delete;
  ~Tap() {
    for (const int end : ends_) ::close(end);
  }

  int inlet() const { return ends_[1]; }

  std::string drain() {
    std::string text;
    std::array<char, 4096> block{};
    for (ssize_t size = 0; (size = ::read(ends_[0], block.data(), block.size())) > 0;) {
      text.append(block.data(), size);
    }
    return text;
  }

 private:
  std::array<int, 2> ends_{};
};

/// Behind a pipe there is usually `tee` or a launcher, which shows the text anyway.
bool standard_error_is_piped() {
  struct stat status{};
  return ::fstat(STDERR_FILENO, &status) == 0 &&
         (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode));
}

/// Sends the children's standard error where the script wants it, and to the user.
class ErrorRelay {
 public:
  ErrorRelay(const Session& session, Watched what)
      : session_(session),
        to_script_(what != Watched::plan),
        may_copy_(what == Watched::plan ||
                  (what == Watched::trainer && !session.shares_standard_error())),
        copies_(what == Watched::plan || !standard_error_is_piped()) {}

  bool is_needed() const { return may_copy_; }

  void pass(std::string_view text) {
    if (to_script_) std::fwrite(text.data(), 1, text.size(), stderr);
    if (!copies_) {
      const size_t error = text.starts_with("error: ") ? 0 : text.find("\nerror: ");
      if (error == std::string_view::npos) return;
      text.remove_prefix(error == 0 ? 0 : error + 1);
      copies_ = true;
    }
    if (may_copy_ && !text.empty()) session_.report(Report::Kind::message, text);
  }

 private:
  const Session& session_;
  bool to_script_;
  bool may_copy_;
  bool copies_;
};

}  // namespace

int watch(const Session& session, std::vector<Program> programs, int first_rank, Watched what) {
  ErrorRelay relay(session, what);
  Tap output;
  Tap errors;
  const OwnerWatch owner(session);
  ChildProcesses children;
  for (int rank = first_rank; Program & program : programs) {
    if (what == Watched::plan) program.output = output.inlet();
    if (relay.is_needed()) program.errors = errors.inlet();
    children.start(rank++, program);
  }
  std::string result;
  const int status = wait_for_ranks(
      children, [&](std::string_view death) { relay.pass(fmt::format("error: {}\n", death)); },
      [&] {
        result += output.drain();
        relay.pass(errors.drain());
        // A launcher needs the chance to end its tasks on other hosts.
        if (owner.is_gone()) {
          children.signal_all(what == Watched::launcher ? SIGTERM : SIGKILL);
        }
      });
  if (!result.empty()) session.report(Report::Kind::result, result);
  return status;
}

}  // namespace bevatron

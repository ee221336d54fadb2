#include "support/process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <thread>

#include "base/error.h"

namespace bevatron::test {
namespace {

template <class Condition>
bool poll_until(const Condition& condition, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace

Process::Process(const std::string& command, const Path& folder) {
  const std::string script =
      fmt::format("exec >'{}' 2>'{}' </dev/null; PATH='{}':$PATH; cd '{}' || exit\n{}",
                  streams_.write("out", "").string(), streams_.write("err", "").string(),
                  executable_path().parent_path().string(), folder.string(), command);
  const std::array<const char*, 4> arguments{"bash", "-c", script.c_str(), nullptr};
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all_signals;
  sigfillset(&all_signals);
  posix_spawnattr_setsigdefault(&attributes, &all_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
  const int code = posix_spawnp(&id_, "bash", nullptr, &attributes,
                                const_cast<char* const*>(arguments.data()), environ);
  posix_spawnattr_destroy(&attributes);
  require(code == 0, "cannot start bash");
}

Process::~Process() {
  if (id_ == 0) return;
  ::kill(-id_, SIGKILL);
  ::waitpid(id_, nullptr, 0);
}

bool Process::wait_for_output(std::string_view text, double seconds) const {
  return poll_until(
      [&] {
        const std::string output = contents_of(streams_ / "out") + contents_of(streams_ / "err");
        return output.find(text) != std::string::npos;
      },
      seconds);
}

Outcome Process::finish(double seconds) {
  int status = SIGKILL;
  if (poll_until([&] { return ::waitpid(id_, &status, WNOHANG) == id_; }, seconds)) {
    id_ = 0;
  } else {
    ADD_FAILURE() << "still running after " << seconds << " s";
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          contents_of(streams_ / "out"), contents_of(streams_ / "err")};
}

Outcome run(const std::string& command, const Path& folder) {
  return Process(command, folder).finish();
}

}  // namespace bevatron::test

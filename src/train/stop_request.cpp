#include "train/stop_request.h"

#include <pthread.h>

#include <chrono>
#include <cstdlib>
#include <utility>

#include "comm/stop_signals.h"

namespace bevatron {

StopRequest::StopRequest(Log log) : log_(std::move(log)), signals_(stop_signals()) {
  // They stay blocked afterwards: a late signal must not turn a finished run into a failed one.
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  listener_ = std::thread([this] { listen(); });
}

StopRequest::~StopRequest() {
  closing_ = true;
  pthread_kill(listener_.native_handle(), SIGUSR1);
  listener_.join();
}

void StopRequest::listen() {
  using Clock = std::chrono::steady_clock;
  // One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
  constexpr auto kEcho = std::chrono::seconds(1);
  Clock::time_point first;
  for (int signal = 0; sigwait(&signals_, &signal) == 0 && !closing_;) {
    if (!armed_) std::_Exit(128 + signal);
    if (!requested_.exchange(true)) {
      first = Clock::now();
      log_.info("asked to stop: saving after this step{}",
                signal == SIGINT ? " (Ctrl-C again quits without saving)" : "");
    } else if (signal == SIGINT && Clock::now() - first > kEcho) {
      std::_Exit(1);
    }
  }
}

}  // namespace bevatron

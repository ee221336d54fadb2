#pragma once

#include <csignal>
#include <thread>
#include <utility>

namespace bevatron {

/// Starts a thread with every signal blocked, so that requests to stop reach the main thread and a
/// write to a dead peer raises no SIGPIPE. Threads that it starts inherit this.
template <class Body>
std::jthread start_helper_thread(Body body) {
  struct BlockedSignals {
    sigset_t before;

    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  };
  const BlockedSignals blocked;
  return std::jthread(std::move(body));
}

}  // namespace bevatron

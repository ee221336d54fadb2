#pragma once

#include <csignal>
#include <initializer_list>

namespace bevatron {

/// The signals that ask a job to save and exit: those of a user, of a terminal that is closed, and
/// of a scheduler that warns of a limit. SIGHUP is left out where it is ignored, as under nohup.
inline sigset_t stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1, SIGUSR2, SIGXCPU}) sigaddset(&signals, signal);
  struct sigaction hangup{};
  ::sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

}  // namespace bevatron

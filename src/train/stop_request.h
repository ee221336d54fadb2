#pragma once

#include <csignal>

#include <atomic>
#include <thread>

#include "base/log.h"

namespace bevatron {

/// Once armed, the stop_signals() ask the run to save and exit rather than end it.
/// A later second SIGINT ends it at once. Create it before any other thread.
class StopRequest {
 public:
  explicit StopRequest(Log log);
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;
  ~StopRequest();

  /// Until this call there is nothing to save, and a signal ends the process.
  void arm() { armed_ = true; }
  bool requested() const { return requested_; }

 private:
  void listen();

  Log log_;
  sigset_t signals_{};
  std::atomic<bool> armed_ = false;
  std::atomic<bool> requested_ = false;
  std::atomic<bool> closing_ = false;
  std::thread listener_;
};

}  // namespace bevatron

#pragma once

#include <chrono>
#include <ctime>
#include <vector>

namespace bevatron {

/// A stretch of one thread's work. Its CPU time leaves out what the system gave to others.
struct TimedWork {
  std::chrono::steady_clock::time_point start, end;
  double cpu_seconds = 0;
  int thread = 0;
};

/// Times the calling thread from its construction.
class WorkTimer {
 public:
  TimedWork so_far(int thread = 0) const {
    return {start_, std::chrono::steady_clock::now(), cpu_seconds() - cpu_start_, thread};
  }

 private:
  static double cpu_seconds() {
    timespec time{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  }

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double cpu_start_ = cpu_seconds();
};

/// Tasks that could all run at once.
struct Burst {
  TimedWork caller;  ///< Which takes some of the tasks, and waits for the rest.
  std::vector<TimedWork> tasks;
};

}  // namespace bevatron

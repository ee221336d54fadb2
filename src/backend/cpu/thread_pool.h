#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace bevatron::cpu {

/// Threads that help the caller with short bursts of work.
///
/// A small model's step is hundreds of bursts of a few microseconds. An OpenMP region ends only
/// when every thread has turned up, so one other busy process on the machine stalls each burst for
/// a time slice. Here a helper that is late is simply not waited for.
class ThreadPool {
 public:
  using Work = void (*)(void* context, int thread);

  explicit ThreadPool(int helpers);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// Calls `work` as thread 0, and on each helper (1 and up) that arrives before that call returns.
  /// Returns when all of those calls have. So any one call must be able to do all of the work.
  void run(Work work, void* context);

 private:
  void help(int thread);
  void stop();

  Work work_ = nullptr;
  void* context_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::atomic<uint32_t> phase_ = 0;  ///< Odd while a burst is open.
  std::atomic<int> sleepers_ = 0;
  alignas(64) std::atomic<int> inside_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace bevatron::cpu

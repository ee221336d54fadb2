#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

namespace bevatron::deferred {

struct Task {
  /// Optional. It is asked once the task is the next of its queue, and may be asked many times.
  std::function<bool()> ready;
  std::function<void()> run;  ///< Optional.
};

/// Runs the queues of one or more simulated devices in an order that is legal and otherwise as
/// unkind as it can be: late, and with some queues starved while others race ahead. It has no
/// thread. Tasks run one at a time, on the threads that submit or wait.
class Scheduler {
 public:
  struct Queue {
    const void* device = nullptr;
    std::deque<std::pair<int64_t, Task>> tasks;  ///< Numbered in the order of submission.
    std::atomic<int64_t> submitted = 0;
    std::atomic<int64_t> completed = 0;
    std::atomic<int64_t> awaited = 0;  ///< The host has waited for this many to complete.
  };

  /// With `in_issue_order`, a task that is not ready holds up all later ones of its device, as it
  /// may on a GPU with CUDA_DEVICE_MAX_CONNECTIONS=1.
  explicit Scheduler(uint64_t seed, bool in_issue_order = false)
      : random_(seed), in_issue_order_(in_issue_order) {}

  std::shared_ptr<Queue> add_queue(const void* device);
  void submit(Queue& queue, Task task);
  /// Runs tasks until `queue` has completed `count`. While none is ready it waits for other
  /// threads.
  void run_until(const Queue& queue, int64_t count);
  /// Runs `change`, which may make tasks ready, while no task is running.
  void intervene(const std::function<void()>& change);
  /// Throws what the first task to fail threw. As on a device, no later task has run.
  void check() const;

 private:
  bool is_runnable(const Queue& queue) const;
  bool run_one();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::mt19937_64 random_;
  bool in_issue_order_;
  std::vector<std::shared_ptr<Queue>> queues_;  ///< By falling priority.
  int64_t task_count_ = 0;
  std::exception_ptr failure_;
};

}  // namespace bevatron::deferred

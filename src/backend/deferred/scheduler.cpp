#include "backend/deferred/scheduler.h"

#include <algorithm>

namespace bevatron::deferred {
namespace {

// One submission in this many runs up to as many tasks, so the device mostly falls behind.
constexpr uint64_t kBurst = 64;
constexpr uint64_t kTasksPerShuffle = 24;

}  // namespace

std::shared_ptr<Scheduler::Queue> Scheduler::add_queue(const void* device) {
  const std::lock_guard lock(mutex_);
  const auto& queue = queues_.emplace_back(std::make_shared<Queue>());
  queue->device = device;
  return queue;
}

void Scheduler::submit(Queue& queue, Task task) {
  const std::lock_guard lock(mutex_);
  queue.tasks.emplace_back(task_count_++, std::move(task));
  ++queue.submitted;
  if (random_() % kBurst == 0) {
    for (uint64_t left = random_() % kBurst; left > 0 && run_one();) --left;
  }
  changed_.notify_all();
}

void Scheduler::run_until(const Queue& queue, int64_t count) {
  std::unique_lock lock(mutex_);
  while (queue.completed < count) {
    if (run_one()) {
      changed_.notify_all();
    } else {
      changed_.wait(lock);
    }
  }
}

void Scheduler::intervene(const std::function<void()>& change) {
  const std::lock_guard lock(mutex_);
  change();
  changed_.notify_all();
}

void Scheduler::check() const {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

bool Scheduler::is_runnable(const Queue& queue) const {
  if (queue.tasks.empty()) return false;
  const auto& front = queue.tasks.front();
  const auto comes_first = [&](const std::shared_ptr<Queue>& other) {
    return other->device == queue.device && !other->tasks.empty() &&
           other->tasks.front().first < front.first;
  };
  if (in_issue_order_ && std::ranges::any_of(queues_, comes_first)) return false;
  return !front.second.ready || front.second.ready();
}

bool Scheduler::run_one() {
  if (random_() % kTasksPerShuffle == 0) std::ranges::shuffle(queues_, random_);
  const auto found =
      std::ranges::find_if(queues_, [&](const auto& queue) { return is_runnable(*queue); });
  if (found == queues_.end()) return false;
  Queue& queue = **found;
  try {
    if (const auto& run = queue.tasks.front().second.run; run && !failure_) run();
  } catch (...) {
    failure_ = std::current_exception();
  }
  queue.tasks.pop_front();
  ++queue.completed;
  return true;
}

}  // namespace bevatron::deferred

#include "backend/cpu/thread_pool.h"

#include <chrono>
#include <system_error>

#include "base/error.h"

namespace bevatron::cpu {
namespace {

// Waking a sleeping thread takes longer than many bursts do, so helpers stay up for a while.
constexpr auto kStayAwake = std::chrono::milliseconds(2);

/// Spins briefly on `done`, and then offers the core to whoever else needs it.
template <class Condition>
bool spin_until(const Condition& done) {
  for (int spin = 0; spin < 1024; ++spin) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` takes no time on a core with one thread.
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int helpers) {
  try {
    for (int thread = 1; thread <= helpers; ++thread) {
      helpers_.emplace_back([this, thread] { help(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}. Lower --threads", helpers + 1, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  phase_ += 2;
  phase_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(Work work, void* context) {
  work_ = work;
  context_ = context;
  ++phase_;
  if (sleepers_ > 0) phase_.notify_all();
  work(context, 0);
  ++phase_;
  while (!spin_until([&] { return inside_ == 0; })) {
  }
}

void ThreadPool::help(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
    while (!spin_until([&] { return phase_ != seen; })) {
      if (std::chrono::steady_clock::now() < bedtime) continue;
      ++sleepers_;
      phase_.wait(seen);
      --sleepers_;
    }
    seen = phase_;
    if (seen % 2 == 0) continue;
    // Either the caller sees this helper inside, or the helper sees that the burst has closed.
    ++inside_;
    if (phase_ == seen) work_(context_, thread);
    --inside_;
  }
}

}  // namespace bevatron::cpu

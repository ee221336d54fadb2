#include "comm/nccl/session.h"

#include <utility>

#include "comm/helper_thread.h"

namespace bevatron::nccl {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};

std::string describe(const Label& label) {
  return fmt::format("{} ({} in the {} group)", label.what, label.function, label.group);
}

/// By the system's clock, since g++ 12's ThreadSanitizer does not see a lock timed by the steady
/// one.
std::unique_lock<std::timed_mutex> lock_within(std::timed_mutex& mutex,
                                               std::chrono::milliseconds wait) {
  return {mutex, std::chrono::system_clock::now() + wait};
}

}  // namespace

Session::Session(Api api, Device& device, Watch watch)
    : api_(std::move(api)),
      device_(device),
      watch_(std::move(watch)),
      thread_(start_helper_thread([this](const std::stop_token& stop) { this->watch(stop); })) {}

Session::~Session() {
  try {
    for (Link& link : links_) {
      if (std::uncaught_exceptions() > exceptions_at_start_) break;
      call({"the end of the job", "ncclCommDestroy", link.group},
           [&] { return api_.comm_destroy(std::exchange(link.comm, nullptr)); });
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what is left is aborted below.
  }
  thread_ = {};
  abort_all();
}

const Session::Link& Session::open(const UniqueId& id, int rank, int ranks, const char* group) {
  device_.make_current();
  Link link{.stream = device_.make_stream(), .group = group};
  call({"linking the GPUs", "ncclCommInitRank", group}, [&] {
    const Result result = api_.comm_init_rank(&link.comm, ranks, id, rank);
    if (result == Result::success) links_.push_back(std::move(link));
    return result;
  });
  return links_.back();
}

void Session::call(const Label& label, const std::function<Result()>& function) {
  const std::lock_guard calling(calling_);
  std::unique_lock lock(mutex_);
  if (!failure_.empty()) throw Error(failure_);
  current_call_ = {label, Clock::now()};
  lock.unlock();
  const Result result = function();
  lock.lock();
  current_call_.reset();
  check(label, result);
}

void Session::await(const Label& label, std::shared_ptr<Event> end) {
  const std::lock_guard lock(mutex_);
  awaited_.push_back({label, Clock::now(), std::move(end)});
}

void Session::check(const Label& label, Result result) const {
  if (result == Result::success) return;
  const std::string_view detail = api_.get_last_error(nullptr);
  fail("{} failed: {}{}{}. NCCL_DEBUG=INFO shows more; --distributed-backend gloo avoids NCCL",
       describe(label), api_.get_error_string(result), detail.empty() ? "" : "; ", detail);
}

void Session::watch(const std::stop_token& stop) {
  try {
    device_.make_current();
    std::condition_variable_any sleep;
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      sleep.wait_for(lock, stop, kPollInterval, [] { return false; });
      if (stop.stop_requested()) return;
      lock.unlock();
      check_errors();
      check_times();
    }
  } catch (const std::exception& error) {
    if (watch_.on_failure) watch_.on_failure(error);
    const std::lock_guard lock(mutex_);
    failure_ = error.what();
  }
  // A communicator must not be aborted during a call. If that never returns, the job ends us.
  const std::unique_lock calling = lock_within(calling_, 10 * kPollInterval);
  if (calling) abort_all();
}

void Session::check_errors() {
  const std::unique_lock calling = lock_within(calling_, kPollInterval);
  if (!calling) return;
  for (const Link& link : links_) {
    if (link.comm == nullptr) continue;
    const Label label{"communication", "ncclCommGetAsyncError", link.group};
    Result error = Result::success;
    check(label, api_.comm_get_async_error(link.comm, &error));
    check(label, error);
  }
}

void Session::check_times() {
  std::unique_lock lock(mutex_);
  std::list<Awaited> open = std::exchange(awaited_, {});
  lock.unlock();
  open.remove_if([](const Awaited& work) { return work.end->done(); });
  lock.lock();
  awaited_.splice(awaited_.begin(), open);

  const std::optional<Awaited> oldest = awaited_.empty() ? current_call_ : awaited_.front();
  const std::chrono::duration<double> timeout(watch_.timeout_seconds);
  if (!oldest || Clock::now() - oldest->since <= timeout) return;
  fail(
      "{} has not finished after {:g} s: another rank or the network has stalled. If it only needs "
      "more time, raise --distributed-timeout-minutes",
      describe(oldest->label), watch_.timeout_seconds);
}

void Session::abort_all() {
  for (Link& link : links_) {
    if (link.comm != nullptr) api_.comm_abort(std::exchange(link.comm, nullptr));
  }
}

}  // namespace bevatron::nccl

#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "backend/stream.h"
#include "comm/nccl/api.h"

namespace bevatron::nccl {

struct Watch {
  double timeout_seconds = 600;
  /// Optional. It hears of a failure first, on another thread: the rank's own may be stuck for
  /// good.
  std::function<void(const std::exception&)> on_failure;
};

/// An operation as errors describe it. All three are literals.
struct Label {
  std::string_view what;
  const char* function = nullptr;
  const char* group = nullptr;
};

/// One rank's communicators, and a thread that watches them. NCCL itself never times out, and tells
/// of network errors only when asked. After either, the thread aborts every communicator, which
/// ends their kernels, and all later calls throw.
class Session {
 public:
  /// A communicator with a stream of its own.
  struct Link {
    Comm comm = nullptr;
    std::unique_ptr<Stream> stream;
    const char* group = nullptr;
  };

  Session(Api api, Device& device, Watch watch);
  /// Collective, unless it comes of an error.
  ~Session();

  const Api& api() const { return api_; }
  Device& device() const { return device_; }

  /// Blocks until all `ranks` that hold `id` have called it.
  const Link& open(const UniqueId& id, int rank, int ranks, const char* group);
  /// Makes one call of NCCL, and throws unless it succeeds.
  void call(const Label& label, const std::function<Result()>& function);
  /// The work of a call must reach `end` in time.
  void await(const Label& label, std::shared_ptr<Event> end);

 private:
  using Clock = std::chrono::steady_clock;

  struct Awaited {
    Label label;
    Clock::time_point since;
    std::shared_ptr<Event> end;  ///< Null for the call that the rank is in.
  };

  void watch(const std::stop_token& stop);
  void check_errors();
  void check_times();
  void check(const Label& label, Result result) const;
  void abort_all();

  Api api_;
  Device& device_;
  Watch watch_;
  int exceptions_at_start_ = std::uncaught_exceptions();

  std::timed_mutex calling_;  ///< NCCL takes one thread at a time. It also guards the links.
  std::list<Link> links_;

  std::mutex mutex_;
  std::optional<Awaited> current_call_;
  std::list<Awaited> awaited_;
  std::string failure_;

  std::jthread thread_;
};

}  // namespace bevatron::nccl

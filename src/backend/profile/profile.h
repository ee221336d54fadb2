#pragma once

#include <chrono>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace bevatron {

/// The ops of a stretch of a run, with their times.
class Profile {
 public:
  using Clock = std::chrono::steady_clock;

  /// A trace holds the first kMaxTraceEvents calls.
  static constexpr size_t kMaxTraceEvents = 1'000'000;

  explicit Profile(bool keep_trace) : keep_trace_(keep_trace) {}

  void add(const OpCost& cost, Clock::time_point start, Clock::time_point end);
  /// Totals cover the whole steps after the first, which also pays for start-up; or that one, if
  /// there is no other. What precedes a step, such as an evaluation, counts as a part of it.
  void end_step();

  /// Time per step by op, or by op and sizes, with the rates against `limits`.
  std::string table(const DeviceLimits& limits, bool by_size) const;
  /// In the JSON trace format that Perfetto and Chrome open.
  std::string trace(int rank) const;

 private:
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
    double flops = 0;
    double bytes = 0;

    void add(const Total& other);
  };
  struct Event {
    std::string_view op;
    std::string sizes;
    Clock::time_point start, end;
  };
  using Totals = std::map<std::pair<std::string_view, std::string>, Total>;

  void keep(Event event);

  bool keep_trace_;
  std::vector<Event> events_;
  Totals open_step_;
  Totals totals_;
  int64_t steps_ = 0;
  double seconds_ = 0;
  Clock::time_point origin_ = Clock::now();
  Clock::time_point step_start_ = origin_;
};

}  // namespace bevatron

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

  /// A trace holds about the first kMaxTraceEvents calls and tasks.
  static constexpr size_t kMaxTraceEvents = 1'000'000;

  enum class Trace { none, ops, tasks };

  explicit Profile(Trace trace) : trace_(trace) {}

  /// Where a backend puts the bursts of the op that is added next; null if they are not wanted.
  std::vector<Burst>* burst_log() { return trace_ == Trace::tasks ? &open_bursts_ : nullptr; }

  void add(const OpCost& cost, Clock::time_point start, Clock::time_point end);
  /// Totals cover the whole steps after the first, which also pays for start-up; or that one, if
  /// there is no other. What precedes a step, such as an evaluation, counts as a part of it.
  void end_step();

  /// Time per step by op, or by op and sizes, with the rates against the limits that `device` has
  /// now.
  std::string table(Backend& device, bool by_size) const;
  /// In the JSON trace format that Perfetto and Chrome open.
  std::string trace(int rank) const;

 private:
  struct Total {
    int64_t calls = 0;
    double seconds = 0;
    double flops = 0;
    double bytes = 0;
    double least_seconds = 0;  ///< For its products, at the limit of their units.

    void add(const Total& other);
  };
  struct Event {
    std::string_view op;
    std::string sizes;
    TimedWork work;  ///< Of these, only a step has a CPU time.
    std::vector<Burst> bursts;
  };
  struct Kind {
    std::string_view op;
    std::string sizes;
    DType factors;
    bool fused;

    auto operator<=>(const Kind&) const = default;
  };
  using Totals = std::map<Kind, Total>;

  void keep(Event event);

  Trace trace_;
  std::vector<Event> events_;
  size_t traced_ = 0;
  std::vector<Burst> open_bursts_;
  Totals open_step_;
  Totals totals_;
  int64_t steps_ = 0;
  double seconds_ = 0;
  Clock::time_point origin_ = Clock::now();
  WorkTimer step_timer_;
};

}  // namespace bevatron

#include "backend/profile/profile.h"

#include <nlohmann/json.hpp>

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/json.h"

namespace bevatron {
namespace {

double seconds_between(Profile::Clock::time_point start, Profile::Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

std::string rate(double amount, double seconds, double limit) {
  if (amount == 0) return fmt::format("{:15}", "");
  return fmt::format("{:8.1f} {:5.0f}%", amount / seconds / 1e9, 100 * amount / seconds / limit);
}

}  // namespace

void Profile::Total::add(const Total& other) {
  calls += other.calls;
  seconds += other.seconds;
  flops += other.flops;
  bytes += other.bytes;
}

void Profile::keep(Event event) {
  if (keep_trace_ && events_.size() < kMaxTraceEvents) events_.push_back(std::move(event));
}

void Profile::add(const OpCost& cost, Clock::time_point start, Clock::time_point end) {
  std::string sizes = fmt::format("{} x {}", cost.shape.rows, cost.shape.cols);
  if (cost.depth >= 0) sizes += fmt::format(" x {}", cost.depth);
  open_step_[{cost.label, sizes}].add({1, seconds_between(start, end), cost.flops, cost.bytes});
  keep({cost.label, std::move(sizes), start, end});
}

void Profile::end_step() {
  if (++steps_ == 2) {
    totals_.clear();
    seconds_ = 0;
  }
  for (const auto& [key, total] : std::exchange(open_step_, {})) totals_[key].add(total);
  const Clock::time_point now = Clock::now();
  seconds_ += seconds_between(step_start_, now);
  keep({"step", std::to_string(steps_), std::exchange(step_start_, now), now});
}

std::string Profile::table(const DeviceLimits& limits, bool by_size) const {
  if (steps_ == 0) return "no step was timed";
  std::map<std::string, Total> merged;
  Total all;
  for (const auto& [key, total] : totals_) {
    merged[fmt::format("{} {}", key.first, by_size ? key.second : "")].add(total);
    all.add(total);
  }
  std::vector<std::pair<std::string, Total>> rows(merged.begin(), merged.end());
  std::sort(rows.begin(), rows.end(),
            [](const auto& a, const auto& b) { return a.second.seconds > b.second.seconds; });
  rows.emplace_back("between ops", Total{0, seconds_ - all.seconds});
  rows.emplace_back("whole step", Total{all.calls, seconds_, all.flops});

  const auto steps = static_cast<double>(std::max<int64_t>(steps_ - 1, 1));
  std::string text = fmt::format(
      "time per step, over {}; this device's limits are {:.0f} GFLOP/s and {:.1f} GB/s\n"
      "{:<44} {:>7} {:>10} {:>6} {:>15} {:>15}",
      steps, limits.flops_per_second / 1e9, limits.bytes_per_second / 1e9, "op", "calls", "ms",
      "share", "GFLOP/s  limit", "GB/s  limit");
  for (const auto& [name, total] : rows) {
    text += fmt::format("\n{:<44} {:>7.0f} {:>10.3f} {:>5.1f}% {} {}", name,
                        static_cast<double>(total.calls) / steps, 1e3 * total.seconds / steps,
                        100 * total.seconds / seconds_,
                        rate(total.flops, total.seconds, limits.flops_per_second),
                        rate(total.bytes, total.seconds, limits.bytes_per_second));
  }
  return text;
}

std::string Profile::trace(int rank) const {
  const auto microseconds = [](Clock::time_point from, Clock::time_point to) {
    return std::chrono::duration<double, std::micro>(to - from).count();
  };
  OrderedJson events;
  events.push_back({{"name", "process_name"},
                    {"ph", "M"},
                    {"pid", rank},
                    {"args", {{"name", fmt::format("rank {}", rank)}}}});
  for (const Event& event : events_) {
    events.push_back({{"name", event.op},
                      {"ph", "X"},
                      {"pid", rank},
                      {"tid", 1},
                      {"ts", microseconds(origin_, event.start)},
                      {"dur", microseconds(event.start, event.end)},
                      {"args", {{"detail", event.sizes}}}});
  }
  return json_text({{"traceEvents", std::move(events)}}) + '\n';
}

}  // namespace bevatron

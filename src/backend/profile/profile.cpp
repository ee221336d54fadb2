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

std::string rate(double amount, double seconds, double least_seconds) {
  if (amount == 0) return fmt::format("{:15}", "");
  return fmt::format("{:8.1f} {:5.0f}%", amount / seconds / 1e9, 100 * least_seconds / seconds);
}

}  // namespace

void Profile::Total::add(const Total& other) {
  calls += other.calls;
  seconds += other.seconds;
  flops += other.flops;
  bytes += other.bytes;
  least_seconds += other.least_seconds;
}

void Profile::keep(Event event) {
  if (trace_ == Trace::none || traced_ >= kMaxTraceEvents) return;
  ++traced_;
  for (const Burst& burst : event.bursts) traced_ += 1 + burst.tasks.size();
  events_.push_back(std::move(event));
}

void Profile::add(const OpCost& cost, Clock::time_point start, Clock::time_point end) {
  std::string sizes = fmt::format("{} x {}", cost.shape.rows, cost.shape.cols);
  if (cost.depth >= 0) sizes += fmt::format(" x {}", cost.depth);
  open_step_[{cost.label, sizes, cost.factors, cost.fused}].add(
      {1, seconds_between(start, end), cost.flops, cost.bytes});
  keep({cost.label, std::move(sizes), {start, end}, std::exchange(open_bursts_, {})});
}

void Profile::end_step() {
  if (++steps_ == 2) {
    totals_.clear();
    seconds_ = 0;
  }
  for (const auto& [key, total] : std::exchange(open_step_, {})) totals_[key].add(total);
  const TimedWork step = std::exchange(step_timer_, {}).so_far();
  seconds_ += seconds_between(step.start, step.end);
  keep({"step", std::to_string(steps_), step});
}

std::string Profile::table(Backend& device, bool by_size) const {
  if (steps_ == 0) return "no step was timed";
  std::map<DType, DeviceLimits> limits{{DType::f32, device.measure_limits(DType::f32)}};
  std::map<std::string, Total> merged;
  Total all;
  for (auto [kind, total] : totals_) {
    if (!limits.contains(kind.factors)) limits[kind.factors] = device.measure_limits(kind.factors);
    const DeviceLimits& units = limits[kind.factors];
    total.least_seconds =
        total.flops / (kind.fused ? units.fused_flops_per_second : units.flops_per_second);
    merged[fmt::format("{} {}", kind.op, by_size ? kind.sizes : "")].add(total);
    all.add(total);
  }
  std::string peaks;
  double bytes_per_second = 0;
  for (const auto& [factors, units] : limits) {
    peaks += fmt::format("{}{:.0f} GFLOP/s in {}", peaks.empty() ? "" : ", ",
                         units.flops_per_second / 1e9, name_of(factors));
    bytes_per_second = std::max(bytes_per_second, units.bytes_per_second);
  }
  std::vector<std::pair<std::string, Total>> rows(merged.begin(), merged.end());
  std::sort(rows.begin(), rows.end(),
            [](const auto& a, const auto& b) { return a.second.seconds > b.second.seconds; });
  rows.emplace_back("between ops", Total{0, seconds_ - all.seconds});
  rows.emplace_back("whole step", Total{all.calls, seconds_, all.flops, 0, all.least_seconds});

  const auto steps = static_cast<double>(std::max<int64_t>(steps_ - 1, 1));
  std::string text = fmt::format(
      "time per step, over {}; this device's limits are {} and {:.1f} GB/s\n"
      "{:<44} {:>7} {:>10} {:>6} {:>15} {:>15}",
      steps, peaks, bytes_per_second / 1e9, "op", "calls", "ms", "share", "GFLOP/s  limit",
      "GB/s  limit");
  for (const auto& [name, total] : rows) {
    text += fmt::format("\n{:<44} {:>7.0f} {:>10.3f} {:>5.1f}% {} {}", name,
                        static_cast<double>(total.calls) / steps, 1e3 * total.seconds / steps,
                        100 * total.seconds / seconds_,
                        rate(total.flops, total.seconds, total.least_seconds),
                        rate(total.bytes, total.seconds, total.bytes / bytes_per_second));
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
  // Row 1 has the steps, ops and bursts, and each further one a thread's tasks.
  const auto add_span = [&](std::string_view name, const TimedWork& work, int row) {
    events.push_back({{"name", name},
                      {"ph", "X"},
                      {"pid", rank},
                      {"tid", row},
                      {"ts", microseconds(origin_, work.start)},
                      {"dur", microseconds(work.start, work.end)}});
    if (work.cpu_seconds > 0) events.back()["tdur"] = 1e6 * work.cpu_seconds;
  };
  for (const Event& event : events_) {
    add_span(event.op, event.work, 1);
    events.back()["args"] = {{"detail", event.sizes}};
    for (const Burst& burst : event.bursts) {
      add_span("burst", burst.caller, 1);
      for (const TimedWork& task : burst.tasks) add_span("task", task, 2 + task.thread);
    }
  }
  return json_text({{"traceEvents", std::move(events)}}) + '\n';
}

}  // namespace bevatron

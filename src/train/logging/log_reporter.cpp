#include <array>
#include <ctime>
#include <utility>

#include "base/numbers.h"
#include "train/logging/reporters.h"

namespace bevatron {
namespace {

std::string local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S", &parts);
  return text.data();
}

/// Sums over the steps since the last multiple of the interval.
struct Interval {
  int steps = 0;
  int skipped = 0;
  int not_finite = 0;
  double applied_loss = 0;
  std::vector<std::pair<double, int>> applied_side_losses;  ///< With the steps that had each.
  int64_t dropped_tokens = 0;
  double busiest_loads = 0;
  double seconds = 0;
  double flops = 0;
  double samples = 0;
  double tokens = 0;

  void add(const StepRecord& record) {
    ++steps;
    skipped += record.skipped ? 1 : 0;
    not_finite += std::isfinite(record.loss) ? 0 : 1;
    applied_loss += record.skipped ? 0 : record.loss;
    applied_side_losses.resize(record.side_losses.size());
    for (size_t i = 0; i < applied_side_losses.size(); ++i) {
      if (record.skipped || std::isnan(record.side_losses[i].value)) continue;
      applied_side_losses[i].first += record.side_losses[i].value;
      applied_side_losses[i].second += 1;
    }
    if (record.expert_loads) {
      dropped_tokens += record.expert_loads->dropped;
      busiest_loads += max_expert_load(*record.expert_loads);
    }
    seconds += record.seconds;
    flops += record.flops_per_rank;
    samples += static_cast<double>(record.size.samples());
    tokens += static_cast<double>(record.size.tokens());
  }

  double per_second(double amount) const { return seconds > 0 ? amount / seconds : 0; }
};

/// Builds a line of fields that each end in " |".
struct Fields {
  std::string line;

  template <class... Args>
  void add(fmt::format_string<Args...> field, Args&&... args) {
    line += " " + fmt::format(field, std::forward<Args>(args)...) + " |";
  }
};

class LogReporter final : public Reporter {
 public:
  LogReporter(ReportConfig config, const RunSchedule& schedule, Log log)
      : config_(std::move(config)),
        schedule_(schedule),
        total_iterations_(schedule.total_iterations()),
        log_(std::move(log)) {}

  void step(const StepRecord& record) override {
    interval_.add(record);
    const bool ends_interval = record.progress.iteration % config_.log_interval == 0;
    unshown_ = record;
    if (!std::exchange(has_begun_, true) || ends_interval || schedule_.finished(record.progress))
      show();
    if (ends_interval) interval_ = {};
  }

  void steps_ended() override { show(); }

  void evaluation(Evaluation when, const Progress& progress, const Score& score) override {
    constexpr std::array kOccasions{"", " on validation set", " on test set"};
    const auto line_of = [&](std::string_view suffix, double loss) {
      std::string line =
          fmt::format(" validation{} loss at iteration {}{} | lm loss value: {:.6E} | ", suffix,
                      progress.iteration, kOccasions[static_cast<size_t>(when)], loss);
      // Only the next-token loss has no details, and only it has a perplexity.
      if (score.details.empty()) line += fmt::format("lm loss PPL: {:.6E} | ", perplexity_of(loss));
      return line;
    };
    std::string lines = line_of("", score.loss);
    for (const auto& [name, value] : score.details)
      lines += fmt::format("{}: {:.6E} | ", name, value);
    const std::string rule(lines.size() + 1, '-');
    for (const auto& [name, loss] : score.by_set) lines += "\n" + line_of("-" + name, loss);
    log_.info("{0}\n{1}\n{0}", rule, lines);
  }

  void task(const Progress& progress, const std::string& name,
            const std::vector<NamedLoss>& metrics) override {
    log_.info("{}", task_log_line(progress, name, metrics));
  }

 private:
  void show() {
    if (unshown_) log_.info("{}", step_line(*unshown_));
    unshown_.reset();
  }

  std::string step_line(const StepRecord& record) const {
    const Progress& done = record.progress;
    Fields fields;
    fields.add("[{}] iteration {:8}/{:8}", local_time(), done.iteration, total_iterations_);
    if (schedule_.epochs) {
      fields.add("epoch: {}", ceil_div(done.iteration - schedule_.epochs->first_iteration,
                                       schedule_.epochs->iterations));
    }
    fields.add("consumed samples: {:12}", done.samples);
    if (config_.consumed_tokens) fields.add("consumed tokens: {:12}", done.tokens);
    fields.add("elapsed time per iteration (ms): {:.1f}",
               1e3 * interval_.seconds / interval_.steps);
    if (config_.throughput) {
      fields.add("throughput per GPU (TFLOP/s/GPU): {:.1f}",
                 interval_.per_second(interval_.flops) / 1e12);
    }
    fields.add("learning rate: {:.6E}", record.next_lr);
    fields.add("global batch size: {:5}", record.size.batch_size);
    if (const int applied = interval_.steps - interval_.skipped; applied > 0) {
      fields.add("lm loss: {:.6E}", interval_.applied_loss / applied);
      for (size_t i = 0; i < record.side_losses.size(); ++i) {
        const auto [sum, steps] = interval_.applied_side_losses[i];
        if (steps > 0) fields.add("{}: {:.6E}", record.side_losses[i].name, sum / steps);
      }
    }
    fields.add("loss scale: {:.1f}", record.next_loss_scale);
    if (!record.skipped) fields.add("grad norm: {:.3f}", record.grad_norm);
    if (config_.num_zeros && record.num_zeros) fields.add("num zeros: {}", *record.num_zeros);
    if (config_.params_norm && record.params_norm) {
      fields.add("params norm: {:.3f}", *record.params_norm);
    }
    if (schedule_.curriculum) fields.add("curriculum seqlen: {:5}", record.size.seq_length);
    fields.add("number of skipped iterations: {:3}", interval_.skipped);
    fields.add("number of nan iterations: {:3}", interval_.not_finite);
    if (record.expert_loads) {
      fields.add("dropped tokens: {}", interval_.dropped_tokens);
      fields.add("max expert load: {:.3f}", interval_.busiest_loads / interval_.steps);
    }
    fields.add("tokens per second: {:.0f}", interval_.per_second(interval_.tokens));
    fields.add("time left: {}", format_duration(intervals_left(done) * interval_.seconds));
    return fields.line;
  }

  /// How many intervals like the last one it takes to reach the nearest end of the run.
  double intervals_left(const Progress& done) const {
    double left =
        schedule_.train_samples
            ? static_cast<double>(*schedule_.train_samples - done.samples) / interval_.samples
            : static_cast<double>(total_iterations_ - done.iteration) / interval_.steps;
    if (schedule_.train_tokens) {
      left = std::min(
          left, static_cast<double>(*schedule_.train_tokens - done.tokens) / interval_.tokens);
    }
    return left;
  }

  ReportConfig config_;
  RunSchedule schedule_;
  int64_t total_iterations_;
  Log log_;
  Interval interval_;
  std::optional<StepRecord> unshown_;
  bool has_begun_ = false;
};

}  // namespace

std::unique_ptr<Reporter> make_log_reporter(const ReportConfig& config, const RunSchedule& schedule,
                                            const Log& log) {
  return std::make_unique<LogReporter>(config, schedule, log);
}

}  // namespace bevatron

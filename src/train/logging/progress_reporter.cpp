#include <optional>

#include "base/numbers.h"
#include "train/logging/reporters.h"

namespace bevatron {
namespace {

class ProgressReporter final : public Reporter {
 public:
  ProgressReporter(const ReportConfig& config, const RunSchedule& schedule, Log log)
      : total_(schedule.total_iterations()),
        interval_(config.names_interval ? config.log_interval : total_),
        log_(std::move(log)) {}

  void step(const StepRecord& record) override {
    ++since_.steps;
    since_.seconds += record.seconds;
    since_.tokens += static_cast<double>(record.size.tokens());
    if (!record.skipped) add_losses(record);
    const int64_t iteration = record.progress.iteration;
    // About fifty lines a run, unless those would come within seconds or minutes apart.
    const bool due = since_.seconds >= (since_.steps * 50 >= total_ ? 5 : 120);
    last_ = record;
    if (!std::exchange(has_begun_, true) || due || iteration == total_ ||
        iteration % interval_ == 0)
      show(record);
  }

  void steps_ended() override {
    if (since_.steps > 0) show(last_);
  }

  void evaluation(Evaluation when, const Progress& progress, const Score& score) override {
    const bool validates = when != Evaluation::final_test;
    std::string line =
        fmt::format("{} loss {:.4f} {}", validates ? "validation" : "test", score.loss,
                    progress.iteration > 0 ? fmt::format("after step {}", progress.iteration)
                                           : "before training");
    if (before_ && validates) line += fmt::format(", from {:.4f}", *before_);
    for (const auto& [name, value] : score.details)
      line += fmt::format(" | {} {:.4f}", name, value);
    for (const auto& [name, loss] : score.by_set) line += fmt::format(" | {} {:.4f}", name, loss);
    log_.info("{}", line);
    if (progress.iteration == 0 && validates) before_ = score.loss;
  }

  void task(const Progress& progress, const std::string& name,
            const std::vector<NamedLoss>& metrics) override {
    log_.info("{}", task_log_line(progress, name, metrics));
  }

 private:
  struct Term {
    std::string name;
    double sum = 0;
    double count = 0;
  };

  /// Sums over the steps since the last line.
  struct Since {
    int64_t steps = 0;
    double seconds = 0;
    double tokens = 0;
    std::vector<Term> terms;  ///< None if every step was skipped.
  };

  void add_losses(const StepRecord& record) {
    std::vector<NamedLoss> losses{{"loss", record.loss}};
    losses.insert(losses.end(), record.side_losses.begin(), record.side_losses.end());
    since_.terms.resize(losses.size());
    for (auto term = since_.terms.begin(); const auto& [name, value] : losses) {
      if (!std::isnan(value)) *term = {name, term->sum + value, term->count + 1};
      ++term;
    }
  }

  void show(const StepRecord& record) {
    const Since since = std::exchange(since_, {});
    const int64_t iteration = record.progress.iteration;
    std::string line =
        fmt::format("step {:>{}}/{}", iteration, std::to_string(total_).size(), total_);
    for (const auto& [name, sum, count] : since.terms) {
      if (count > 0) line += fmt::format(" | {} {:.4f}", name, sum / count);
    }
    if (since.terms.empty()) line += " | skipped for overflow";
    const double left = static_cast<double>(total_ - iteration) / static_cast<double>(since.steps);
    log_.info("{} | lr {:.1e} | {:.0f} tokens/s | {} left", line, record.lr,
              since.tokens / since.seconds, format_duration(left * since.seconds));
  }

  int64_t total_;
  int64_t interval_;
  Log log_;
  Since since_;
  StepRecord last_;
  bool has_begun_ = false;
  std::optional<double> before_;
};

}  // namespace

std::unique_ptr<Reporter> make_progress_reporter(const ReportConfig& config,
                                                 const RunSchedule& schedule, const Log& log) {
  return std::make_unique<ProgressReporter>(config, schedule, log);
}

}  // namespace bevatron

#include "train/reporter.h"

#include <functional>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "train/logging/reporters.h"

namespace bevatron {
namespace {

/// A file of numbers is worth less than the run, so training goes on if it cannot be written.
class ForgivenReporter final : public Reporter {
 public:
  using Opener = std::function<std::unique_ptr<Reporter>()>;

  /// A failure to open the file is still thrown, since nothing is lost yet.
  ForgivenReporter(std::string_view flag, Opener open, Log log)
      : flag_(flag), open_(std::move(open)), log_(std::move(log)), reporter_(open_()) {}

  void step(const StepRecord& record) override {
    attempt(record.progress, [&] { reporter_->step(record); });
  }

  void evaluation(Evaluation when, const Progress& progress, const Score& score) override {
    attempt(progress, [&] { reporter_->evaluation(when, progress, score); });
  }

  void task(const Progress& progress, const std::string& name,
            const std::vector<NamedLoss>& metrics) override {
    attempt(progress, [&] { reporter_->task(progress, name, metrics); });
  }

 private:
  static constexpr int64_t kStepsBetweenTries = 100;

  template <class Write>
  void attempt(const Progress& progress, const Write& write) {
    if (progress.iteration < next_try_) return;
    try {
      if (!reporter_) reporter_ = open_();
      write();
    } catch (const Error& error) {
      reporter_.reset();  // The file may end inside an entry, which opening it anew deals with.
      next_try_ = progress.iteration + kStepsBetweenTries;
      log_.warn("{}: {}; training goes on, and tries again at iteration {}", flag_, error.what(),
                next_try_);
    }
  }

  std::string_view flag_;
  Opener open_;
  Log log_;
  std::unique_ptr<Reporter> reporter_;
  int64_t next_try_ = 0;
};

class AllReporters final : public Reporter {
 public:
  void add(std::unique_ptr<Reporter> reporter) { reporters_.push_back(std::move(reporter)); }

  void step(const StepRecord& record) override {
    for (const auto& reporter : reporters_) reporter->step(record);
  }

  void steps_ended() override {
    for (const auto& reporter : reporters_) reporter->steps_ended();
  }

  void evaluation(Evaluation when, const Progress& progress, const Score& score) override {
    for (const auto& reporter : reporters_) reporter->evaluation(when, progress, score);
  }

  void task(const Progress& progress, const std::string& name,
            const std::vector<NamedLoss>& metrics) override {
    for (const auto& reporter : reporters_) reporter->task(progress, name, metrics);
  }

 private:
  std::vector<std::unique_ptr<Reporter>> reporters_;
};

}  // namespace

double max_expert_load(const ExpertLoads& loads) {
  double worst = 1;
  for (const std::vector<int64_t>& layer : loads.by_layer) {
    const int64_t total = std::reduce(layer.begin(), layer.end());
    if (total == 0) continue;
    const int64_t busiest = std::ranges::max(layer);
    worst = std::max(worst,
                     static_cast<double>(busiest * std::ssize(layer)) / static_cast<double>(total));
  }
  return worst;
}

std::string task_log_line(const Progress& progress, const std::string& name,
                          const std::vector<NamedLoss>& metrics) {
  std::string line = fmt::format("task {} at iteration {}", name, progress.iteration);
  for (const auto& [metric, value] : metrics) line += fmt::format(" | {}: {:.4f}", metric, value);
  return line;
}

std::unique_ptr<Reporter> make_reporter(const ReportConfig& config, const RunSchedule& schedule,
                                        const Log& log) {
  auto all = std::make_unique<AllReporters>();
  if (!config.metrics_file.empty()) {
    all->add(std::make_unique<ForgivenReporter>(
        "--metrics-file", [=] { return make_metrics_reporter(config, schedule); }, log));
  }
  if (!config.tensorboard_folder.empty()) {
    const bool curriculum = schedule.curriculum.has_value();
    all->add(std::make_unique<ForgivenReporter>(
        "--tensorboard-dir", [=] { return make_tensorboard_reporter(config, curriculum); }, log));
  }
  // Last, so that whoever sees a step's line finds that step in the files.
  all->add(config.compact ? make_progress_reporter(config, schedule, log)
                          : make_log_reporter(config, schedule, log));
  return all;
}

}  // namespace bevatron

#include "train/reporter.h"

#include <vector>

#include "train/report/reporters.h"

namespace bevatron {
namespace {

class AllReporters final : public Reporter {
 public:
  void add(std::unique_ptr<Reporter> reporter) { reporters_.push_back(std::move(reporter)); }

  void step(const StepRecord& record) override {
    for (const auto& reporter : reporters_) reporter->step(record);
  }

  void evaluation(Evaluation when, const Progress& progress, double loss) override {
    for (const auto& reporter : reporters_) reporter->evaluation(when, progress, loss);
  }

 private:
  std::vector<std::unique_ptr<Reporter>> reporters_;
};

}  // namespace

std::unique_ptr<Reporter> make_reporter(const ReportConfig& config, const RunSchedule& schedule,
                                        const Log& log) {
  auto all = std::make_unique<AllReporters>();
  if (!config.metrics_file.empty()) all->add(make_metrics_reporter(config.metrics_file));
  if (!config.tensorboard_folder.empty()) {
    all->add(make_tensorboard_reporter(config, schedule.curriculum.has_value()));
  }
  // Last, so that whoever sees a step's line finds that step in the files.
  all->add(make_log_reporter(config, schedule, log));
  return all;
}

}  // namespace bevatron

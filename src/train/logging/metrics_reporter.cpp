#include <nlohmann/json.hpp>

#include <array>

#include "base/json.h"
#include "train/logging/reporters.h"

namespace bevatron {
namespace {

/// More counts than this would swamp the other fields if every step had them.
constexpr size_t kMostCountsOnEveryStep = 512;

/// Whether an earlier run died, or ran out of disk, in the middle of a line.
bool ends_inside_line(const Path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  const File file = File::open_for_reading(path);
  std::array<std::byte, 1> last{std::byte{'\n'}};
  if (file.size() > 0) file.read_at(file.size() - 1, last);
  return last[0] != std::byte{'\n'};
}

class MetricsReporter final : public Reporter {
 public:
  MetricsReporter(const ReportConfig& config, RunSchedule schedule)
      : log_interval_(config.log_interval),
        schedule_(std::move(schedule)),
        file_(File::open_for_appending(config.metrics_file)) {
    if (ends_inside_line(config.metrics_file)) file_.write("\n");
  }

  void step(const StepRecord& record) override {
    OrderedJson line{{"iteration", record.progress.iteration},
                     {"loss", record.loss},
                     {"grad_norm", record.grad_norm},
                     {"lr", record.lr},
                     {"loss_scale", record.loss_scale},
                     {"skipped", record.skipped},
                     {"batch_size", record.size.batch_size},
                     {"seq_length", record.size.seq_length},
                     {"consumed_samples", record.progress.samples},
                     {"consumed_tokens", record.progress.tokens},
                     {"step_seconds", record.seconds}};
    if (record.params_norm) line["params_norm"] = *record.params_norm;
    if (record.num_zeros) line["num_zeros"] = *record.num_zeros;
    for (const auto& [name, value] : record.side_losses) line[name] = value;
    if (const auto& loads = record.expert_loads) {
      line["dropped_tokens"] = loads->dropped;
      line["max_expert_load"] = max_expert_load(*loads);
      if (lists_counts(*loads, record.progress)) line["tokens_per_expert"] = loads->by_layer;
    }
    file_.write(json_text(line) + '\n');
  }

  void evaluation(Evaluation when, const Progress& progress, const Score& score) override {
    const std::string part = when == Evaluation::final_test ? "test_" : "valid_";
    OrderedJson line{{"iteration", progress.iteration}, {part + "loss", score.loss}};
    for (const auto& [name, value] : score.details) line[part + name] = value;
    for (const auto& [name, loss] : score.by_set) line[part + "sets"][name] = loss;
    file_.write(json_text(line) + '\n');
  }

  void task(const Progress& progress, const std::string& name,
            const std::vector<NamedLoss>& metrics) override {
    OrderedJson line{{"iteration", progress.iteration}, {"task", name}};
    for (const auto& [metric, value] : metrics) line[metric] = value;
    file_.write(json_text(line) + '\n');
  }

 private:
  bool lists_counts(const ExpertLoads& loads, const Progress& done) const {
    size_t counts = 0;
    for (const std::vector<int64_t>& layer : loads.by_layer) counts += layer.size();
    return counts <= kMostCountsOnEveryStep || done.iteration % log_interval_ == 0 ||
           schedule_.finished(done);
  }

  int64_t log_interval_;
  RunSchedule schedule_;
  File file_;
};

}  // namespace

std::unique_ptr<Reporter> make_metrics_reporter(const ReportConfig& config,
                                                const RunSchedule& schedule) {
  create_folder(config.metrics_file.parent_path());
  return std::make_unique<MetricsReporter>(config, schedule);
}

}  // namespace bevatron

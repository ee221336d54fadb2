#include <array>

#include "train/logging/reporters.h"

namespace bevatron {
namespace {

/// The shortest spelling that reads back as the same double.
std::string json_number(double value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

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
  explicit MetricsReporter(const Path& path) : file_(File::open_for_appending(path)) {
    if (ends_inside_line(path)) file_.write("\n");
  }

  void step(const StepRecord& record) override {
    std::string line = fmt::format(
        R"({{"iteration": {}, "loss": {}, "grad_norm": {}, "lr": {}, "loss_scale": {}, )"
        R"("skipped": {}, "batch_size": {}, "seq_length": {}, "consumed_samples": {}, )"
        R"("consumed_tokens": {}, "step_seconds": {})",
        record.progress.iteration, json_number(record.loss), json_number(record.grad_norm),
        json_number(record.lr), json_number(record.loss_scale), record.skipped,
        record.size.batch_size, record.size.seq_length, record.progress.samples,
        record.progress.tokens, json_number(record.seconds));
    if (record.params_norm) line += R"(, "params_norm": )" + json_number(*record.params_norm);
    if (record.num_zeros) line += R"(, "num_zeros": )" + std::to_string(*record.num_zeros);
    file_.write(line + "}\n");
  }

  void evaluation(Evaluation when, const Progress& progress, double loss) override {
    file_.write(fmt::format("{{\"iteration\": {}, \"{}_loss\": {}}}\n", progress.iteration,
                            when == Evaluation::final_test ? "test" : "valid", json_number(loss)));
  }

 private:
  File file_;
};

}  // namespace

std::unique_ptr<Reporter> make_metrics_reporter(const Path& file) {
  create_folder(file.parent_path());
  return std::make_unique<MetricsReporter>(file);
}

}  // namespace bevatron

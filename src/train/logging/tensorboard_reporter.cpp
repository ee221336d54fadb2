#include <vector>

#include "train/logging/event_file.h"
#include "train/logging/reporters.h"

namespace bevatron {
namespace {

/// The scalars of one moment, under Megatron's tags.
struct Scalars {
  Progress progress;
  bool against_tokens = false;
  std::vector<Scalar> list;

  /// Plots the value against iterations, against samples, and maybe against tokens.
  void add(const std::string& tag, double value) {
    list.push_back({tag, progress.iteration, value});
    list.push_back({tag + " vs samples", progress.samples, value});
    if (against_tokens) list.push_back({tag + " vs tokens", progress.tokens, value});
  }
};

class TensorBoardReporter final : public Reporter {
 public:
  TensorBoardReporter(const ReportConfig& config, bool curriculum)
      : config_(config), curriculum_(curriculum), file_(config.tensorboard_folder) {}

  void step(const StepRecord& record) override {
    if (record.progress.iteration % config_.tensorboard_interval != 0) return;
    Scalars scalars{record.progress, config_.consumed_tokens};
    scalars.add("learning-rate", record.next_lr);
    scalars.add("batch-size", static_cast<double>(record.size.batch_size));
    scalars.add("loss-scale", record.next_loss_scale);
    if (std::isfinite(record.loss)) scalars.add("lm loss", record.loss);
    for (const auto& [name, value] : record.side_losses) {
      if (std::isfinite(value)) scalars.add(name, value);
    }
    if (const auto& loads = record.expert_loads) {
      scalars.add("dropped-tokens", static_cast<double>(loads->dropped));
      scalars.add("max-expert-load", max_expert_load(*loads));
    }
    if (!record.skipped) scalars.add("grad-norm", record.grad_norm);
    if (record.num_zeros) scalars.add("num-zeros", static_cast<double>(*record.num_zeros));
    if (record.params_norm) scalars.add("params-norm", *record.params_norm);
    if (curriculum_) scalars.add("curriculum_seqlen", static_cast<double>(record.size.seq_length));
    if (config_.consumed_tokens) {
      scalars.add("consumed-tokens", static_cast<double>(record.progress.tokens));
    }
    if (config_.tensorboard_timers && record.seconds > 0) {
      scalars.add("iteration-time", record.seconds);
      scalars.add("throughput", record.flops_per_rank / record.seconds / 1e12);
    }
    file_.write(scalars.list);
  }

  void evaluation(Evaluation when, const Progress& progress, const Score& score) override {
    const std::string part = when == Evaluation::final_test ? " test" : " validation";
    Scalars scalars{progress, config_.consumed_tokens};
    const auto add_loss = [&](const std::string& tag, double loss) {
      scalars.add(tag, loss);
      if (config_.tensorboard_perplexity && score.details.empty())
        scalars.add(tag + " ppl", perplexity_of(loss));
    };
    add_loss("lm loss" + part, score.loss);
    for (const auto& [name, loss] : score.by_set)
      add_loss(fmt::format("lm loss{}-{}", part, name), loss);
    for (const auto& [name, value] : score.details) {
      if (std::isfinite(value)) scalars.add(name + part, value);
    }
    file_.write(scalars.list);
  }

  void task(const Progress& progress, const std::string& name,
            const std::vector<NamedLoss>& metrics) override {
    Scalars scalars{progress, config_.consumed_tokens};
    for (const auto& [metric, value] : metrics) {
      if (std::isfinite(value)) scalars.add(fmt::format("tasks/{}/{}", name, metric), value);
    }
    file_.write(scalars.list);
  }

 private:
  ReportConfig config_;
  bool curriculum_;
  EventFile file_;
};

}  // namespace

std::unique_ptr<Reporter> make_tensorboard_reporter(const ReportConfig& config, bool curriculum) {
  return std::make_unique<TensorBoardReporter>(config, curriculum);
}

}  // namespace bevatron

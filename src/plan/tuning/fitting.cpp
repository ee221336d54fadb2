#include "plan/tuning/fitting.h"

#include <algorithm>
#include <functional>

#include "base/numbers.h"
#include "train/rehearsal.h"

namespace bevatron {
namespace {

/// The rest is for the records, the tokenizer, gaps, and what else the machine is doing.
constexpr double kShareForTensors = 0.8;
/// Tokens in a microbatch beyond which it gets no quicker.
constexpr int64_t kEnoughOnCpu = 2048;
constexpr int64_t kEnoughOnGpu = 16384;

class Fitter {
 public:
  Fitter(TrainConfig run, const WholePart& records, const TuningMachine& machine)
      : run_(std::move(run)), records_(records), machine_(machine) {
    for (int64_t number = 0; number < records.count; ++number) {
      const Sample sample = records.source->sample(number);
      fullest_first_.push_back({record_length(sample), std::ssize(sample.tokens), number});
      lengths_.push_back(fullest_first_.back().length);
      tokens_ += std::ssize(sample.tokens);
    }
    std::ranges::sort(fullest_first_, std::greater(), &Record::tokens);
    std::ranges::sort(lengths_, std::greater());
  }

  int64_t length_without(int64_t longest) const { return lengths_[longest]; }

  /// The largest that divides `per_replica`, is below `limit` and is worth having.
  int64_t micro_batch_below(int64_t limit, int64_t per_replica) const {
    const int64_t enough =
        (machine_.is_gpu ? kEnoughOnGpu : kEnoughOnCpu) * records_.count / tokens_;
    int64_t size = std::max<int64_t>(1, std::min({limit - 1, per_replica, enough}));
    while (per_replica % size != 0) --size;
    return size;
  }

  /// Of the fullest rank, in bytes.
  int64_t peak(const Fit& fit) const {
    TrainConfig run = run_;
    run.schedule.global_batch = fit.global_batch;
    run.schedule.micro_batch = fit.micro_batch;
    if (fit.bf16) run.execution.dtype = DType::bf16;
    if (fit.recompute) run.execution.recompute = {RecomputeMode::uniform, 1};
    OptimizerConfig& optimizer = run.optimizer;
    optimizer.sharding = std::max(optimizer.sharding, fit.sharding);
    if (fit.split_master && optimizer.storage.master == StateFormat::fp32)
      optimizer.storage.master = StateFormat::remainder;
    if (fit.offload) optimizer.storage.offloaded = 1;

    std::vector<Sample> fullest;
    for (const Record& record : fullest_first_) {
      if (record.length > fit.length || std::ssize(fullest) == fit.micro_batch) continue;
      fullest.push_back(records_.source->sample(record.number));
    }
    int64_t peak = 0;
    const DeviceRates rates = rates_for_memory(machine_.is_gpu);
    for (const RehearsedRank& stage : Rehearsal(run, fullest, rates).run_pipeline(0))
      peak = std::max(peak, stage.memory.peak());
    return peak;
  }

 private:
  struct Record {
    int64_t length, tokens, number;
  };

  TrainConfig run_;
  const WholePart& records_;
  const TuningMachine& machine_;
  std::vector<Record> fullest_first_;
  std::vector<int64_t> lengths_;  ///< The longest first.
  int64_t tokens_ = 0;
};

}  // namespace

Fit fit_to_machine(TrainConfig run, const WholePart& records, int64_t global_batch,
                   const FitFreedom& freedom, const TuningMachine& machine) {
  const int64_t per_replica = std::max<int64_t>(1, global_batch / run.mesh.dp);
  const int64_t given_micro_batch = run.schedule.micro_batch;
  const bool given_bf16 = run.execution.dtype == DType::bf16;
  const Fitter fitter(std::move(run), records, machine);
  Fit fit{.global_batch = global_batch,
          .length = fitter.length_without(0),
          .bf16 = freedom.precision && machine.has_fast_bf16,
          .sharding = freedom.sharding ? OptimizerSharding::state : OptimizerSharding::none};

  // Each comes on top of those before it.
  const std::function<void()> savings[] = {
      [] {},
      [&] { fit.sharding = freedom.sharding ? OptimizerSharding::weights : fit.sharding; },
      [&] { fit.recompute = freedom.recomputation; },
      [&] { fit.split_master = (fit.bf16 = freedom.precision) || given_bf16; },
      [&] { fit.offload = machine.is_gpu; },
      [&] { fit.length = fitter.length_without(freedom.length ? records.count / 100 : 0); },
      [&] { fit.length = fitter.length_without(freedom.length ? records.count / 10 : 0); }};
  const auto room = static_cast<int64_t>(kShareForTensors * static_cast<double>(machine.memory));
  for (const auto& save : savings) {
    save();
    fit.micro_batch = freedom.micro_batch ? 1 : given_micro_batch;
    if (fitter.peak(fit) > room) continue;
    for (int64_t limit = per_replica + 1; freedom.micro_batch; limit = fit.micro_batch) {
      fit.micro_batch = fitter.micro_batch_below(limit, per_replica);
      if (fit.micro_batch == 1 || fitter.peak(fit) <= room) break;
    }
    fit.leaves_records_out = fit.length < fitter.length_without(0);
    return fit;
  }
  fail<UsageError>(
      "not enough memory: with every saving that its flags leave open, this tune needs {} a rank, "
      "and can count on {}. --lora-rank 16 trains a small adapter instead, --lora-base-dtype nf4 "
      "also holds the model in 4 bits, and --max-padding-length leaves out long records",
      format_bytes(static_cast<double>(fitter.peak(fit))), format_bytes(static_cast<double>(room)));
}

// A sample lacks its record's last token.
int64_t record_length(const Sample& sample) { return std::ranges::max(sample.positions) + 2; }

Fit fit_of(const Flags& run) {
  Fit fit{.global_batch = run.integer("--global-batch-size").value_or(1),
          .micro_batch = run.integer("--micro-batch-size").value_or(1),
          .length =
              run.integer("--max-padding-length").value_or(run.integer("--seq-length").value_or(0)),
          .bf16 = run.has("--bf16"),
          .split_master = run.has("--use-precision-aware-optimizer"),
          .recompute = run.text("--recompute-granularity") == "full",
          .offload = run.has("--optimizer-cpu-offload")};
  if (run.has("--use-distributed-optimizer")) fit.sharding = OptimizerSharding::state;
  if (run.has("--use-megatron-fsdp")) fit.sharding = OptimizerSharding::weights;
  return fit;
}

}  // namespace bevatron

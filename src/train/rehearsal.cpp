#include "train/rehearsal.h"

#include <algorithm>
#include <cmath>

#include "train/largest_batch.h"
#include "train/learner.h"

namespace bevatron {
namespace {

/// Tokens take real memory even here. A larger microbatch is rehearsed in part, and scaled up.
constexpr int64_t kMaxRehearsedTokens = int64_t{1} << 20;

class RepeatedSamples final : public BatchSource {
 public:
  explicit RepeatedSamples(std::span<const Sample> samples) : samples_(samples) {}

  Sample sample(int64_t number) const override { return samples_[number % std::ssize(samples_)]; }

 private:
  std::span<const Sample> samples_;
};

std::vector<Microbatch> repeat(std::span<const Sample> samples, int64_t microbatches,
                               const Model& model) {
  return load_microbatches(RepeatedSamples(samples),
                           {.global_batch = microbatches * std::ssize(samples),
                            .micro_batch = std::ssize(samples),
                            .token_multiple = model.token_multiple()});
}

RankMemory state_memory(Learner& learner, const MetaBackend& backend) {
  RankMemory memory{.weights = learner.model().weight_bytes(),
                    .gradients = learner.optimizer().reducer().bytes(),
                    .offloaded = backend.offloaded_bytes()};
  memory.optimizer = backend.memory_use().in_use - memory.weights - memory.gradients;
  return memory;
}

int64_t scaled(int64_t bytes, double factor) {
  return std::llround(std::min(static_cast<double>(bytes) * factor, 0x1p61));
}

}  // namespace

int64_t microbatches_per_rank(const TrainConfig& config) {
  return config.schedule.global_batch / config.schedule.micro_batch / config.mesh.dp;
}

std::vector<int64_t> rehearsed_steps(const TrainConfig& config) {
  const int64_t microbatches = microbatches_per_rank(config);
  const PipelineSplit& split = config.execution.pipeline;
  const int64_t round =
      split.microbatch_group == 0
          ? config.mesh.pp
          : microbatch_group_size({config.mesh.pp, split.chunks_per_rank,
                                   static_cast<int>(microbatches), split.microbatch_group});
  return microbatches > 2 * round ? std::vector{round, 2 * round} : std::vector{microbatches};
}

Rehearsal::Rehearsal(const TrainConfig& config, std::span<const Sample> samples,
                     const DeviceRates& rates)
    : config_(config),
      rates_(rates),
      samples_(samples.begin(), samples.end()),
      steps_(rehearsed_steps(config)) {
  const RunSchedule& schedule = config.schedule;
  if (samples_.empty()) {
    const int64_t length = config.skip_training ? schedule.seq_length : longest_step(schedule);
    const int64_t count =
        std::clamp<int64_t>(kMaxRehearsedTokens / length, 1, schedule.micro_batch);
    samples_.assign(count, largest_sample(config, length));
    shrunk_by_ = static_cast<double>(schedule.micro_batch) / static_cast<double>(count);
  }
  microbatches_ = static_cast<double>(microbatches_per_rank(config)) * shrunk_by_;
}

std::vector<RehearsedRank> Rehearsal::run_pipeline(int rank) const {
  std::vector<RehearsedRank> stages(config_.mesh.pp);
  std::vector<Trace> traces = record_pipeline(config_.mesh, rank, [&](Mesh& mesh, auto& recorder) {
    stages[mesh.pp->rank()] = run_rank(mesh, recorder);
  });
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    stages[stage].trace = std::move(traces[stage]);
  }
  return stages;
}

RehearsedRank Rehearsal::run_rank(Mesh& mesh, Recorder& recorder) const {
  MetaBackend backend(rates_);
  recorder.follow_clock(backend.work().seconds);
  Model model(config_.model, config_.execution, backend, mesh, config_.optimizer.buckets());
  Learner learner(config_, model, backend, mesh);
  RehearsedRank result{state_memory(learner, backend)};
  for (const Bucket& bucket : model.params().buckets()) {
    if (bucket.params.front()->spec().of_experts) result.expert_elements += bucket.size;
  }

  const auto mark = [&] {
    recorder.mark();
    result.flops.push_back(backend.work().flops);
    result.busy_seconds.push_back(backend.work().seconds);
  };
  const auto evaluate_on = [&](std::span<const Microbatch> batch) {
    make_executor(model, backend, mesh).evaluate(batch, backend.zeros(DType::f64, {1}));
  };
  // Like every later step, the first then begins by gathering what the shards have updated.
  learner.optimizer().publish_weights();
  std::call_once(packed_, [&] { batch_ = repeat(samples_, steps_.back(), model); });
  mark();
  for (const int64_t count : steps_) {
    const auto batch = std::span(batch_).first(count);
    if (config_.skip_training) {
      evaluate_on(batch);
    } else {
      learner.step({},
                   {count * std::ssize(samples_) * mesh.batch->size(), config_.schedule.seq_length},
                   batch);
    }
    mark();
  }
  // Validation needs less than training, unless a curriculum keeps the training samples short or
  // its own microbatches are larger.
  const RunSchedule& schedule = config_.schedule;
  const bool is_larger = schedule.eval_micro_batch() > schedule.micro_batch;
  if (schedule.eval_iters > 0 && (is_larger || longest_step(schedule) < schedule.seq_length)) {
    const auto count = static_cast<size_t>(
        std::ceil(static_cast<double>(schedule.eval_micro_batch()) / shrunk_by_));
    const std::vector full(is_larger ? count : samples_.size(),
                           largest_sample(config_, schedule.seq_length));
    evaluate_on(repeat(full, steps_.front(), model));
  }

  const MemoryUse use = backend.memory_use();
  result.memory.activations = scaled(use.peak - result.memory.state(), shrunk_by_);
  result.memory.gaps = use.reserved - use.peak;
  return result;
}

double Rehearsal::per_step(std::span<const double> at_marks) const {
  const double first = at_marks[1] - at_marks[0];
  if (steps_.size() == 1) return first * shrunk_by_;
  const double second = at_marks[2] - at_marks[1];
  const double per_microbatch = (second - first) / static_cast<double>(steps_[1] - steps_[0]);
  return first + per_microbatch * (microbatches_ - static_cast<double>(steps_[0]));
}

}  // namespace bevatron

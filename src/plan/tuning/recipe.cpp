#include "plan/tuning/recipe.h"

#include <algorithm>
#include <numeric>

#include "base/numbers.h"
#include "config/configs.h"
#include "config/instruction_settings.h"
#include "config/loading.h"
#include "models/options.h"
#include "plan/tuning/fitting.h"

namespace bevatron {
namespace {

using Names = std::initializer_list<std::string_view>;

/// Longer records are rare, and a text is better cut into pieces than learned as one.
constexpr int64_t kLongestByDefault = 8192;
constexpr int64_t kLengthStep = 64;

/// Flags that give way to the user's.
class Choices {
 public:
  explicit Choices(const Flags& given) : given_(given) {}

  bool is_open(Names names) const {
    return std::ranges::none_of(names, [&](std::string_view name) { return given_.has(name); });
  }
  /// `rivals` are other ways to say the same.
  template <class Value>
  void add(std::string_view name, const Value& value, Names rivals = {}) {
    if (is_open({name}) && is_open(rivals)) append({std::string(name), fmt::format("{}", value)});
  }
  void add(std::string_view name) {
    if (is_open({name})) append({std::string(name)});
  }
  void append(const std::vector<std::string>& more) {
    words_.insert(words_.end(), more.begin(), more.end());
  }

  const std::vector<std::string>& words() const { return words_; }

 private:
  const Flags& given_;
  std::vector<std::string> words_;
};

struct TrialRun {
  TrainConfig run;  ///< On the request's model and records, and valid whatever their sizes.
  bool loads_adapter = false;
};

TrialRun trial_run(const TuningRequest& request, const Flags& given, const Log& log) {
  if (!reads_instructions(given)) {
    fail<UsageError>(
        "{} is no file or folder of records or text; name one, or give preprocessed and image data "
        "to `bevatron train`",
        given.list("--train-data-path").front());
  }
  Findings findings(given);
  const Source source = read_required_source(Flags(Command::eval, request.words), findings, log);
  Choices choices(given);
  choices.add("--max-padding-length",
              std::min(default_sequence_length(source.info()->model), kLongestByDefault),
              {"--seq-length"});
  choices.add("--epochs", 1, {"--train-iters"});
  choices.add("--keep-last");
  choices.add("--micro-batch-size", 1);
  choices.add("--lr", 1);
  choices.append(request.words);
  return {train_config(Flags(Command::train, choices.words()), request.machine.ranks, Log()),
          source.info()->model.adapter || given.has("--lora-adapter")};
}

/// A twentieth, but no more than says enough, and none of a handful.
int64_t held_out_of(int64_t records) {
  return records < 10 ? 0 : std::clamp<int64_t>(records / 20, 2, 500);
}

int64_t global_batch_for(int64_t records) {
  int64_t batch = 8;
  for (int64_t many = 1000; many <= records && batch < 64; many *= 10) batch *= 2;
  return batch;
}

/// A third pass over the same records raises the loss on others, unless the steps are very few.
int64_t epochs_for(int64_t records, bool on_preferences) {
  if (on_preferences) return records < 2000 ? 2 : 1;
  return records < 32 ? 3 : records < 20'000 ? 2 : 1;
}

/// Wider models need smaller rates. An adapter takes ten times that, and preferences a tenth.
std::string rate_for(const ModelSpec& model, bool on_adapter, bool on_preferences) {
  const double rate = 0.05 / static_cast<double>(std::max<int64_t>(model.hidden, 256));
  return fmt::format("{:.0e}", rate * (on_adapter ? 10 : 1) * (on_preferences ? 0.1 : 1));
}

void choose_schedule(Choices& choices, const Flags& given, const TrialRun& trial, int64_t records,
                     int64_t batch) {
  const bool on_adapter = trial.run.model.adapter.has_value();
  const bool on_preferences = trial.run.execution.objective->traits().judges_answers;
  if (on_adapter && !trial.loads_adapter) choices.add("--lora-alpha", 32);
  if (given.text("--optimizer").ends_with("muon")) choices.add("--muon-extra-scale-factor", 0.2);
  const int64_t epochs = given.integer("--epochs").value_or(epochs_for(records, on_preferences));
  choices.add("--epochs", epochs, {"--train-iters"});
  choices.add("--keep-last");
  choices.add("--lr", rate_for(trial.run.model, on_adapter, on_preferences));
  // A warm-up begins with a rate of 0, so one that is shorter than a step would only waste it.
  if (given.integer("--train-iters").value_or(epochs * ceil_div(records, batch)) >= 20) {
    choices.add("--lr-warmup-fraction", 0.05,
                {"--lr-warmup-iters", "--lr-warmup-samples", "--lr-warmup-tokens"});
  }
  choices.add("--weight-decay", 0, {"--start-weight-decay"});
}

}  // namespace

std::vector<std::string> choose_recipe(const TuningRequest& request, const Log& log) {
  const Flags given(Command::train, request.words);
  const TrialRun tried = trial_run(request, given, log);
  const TrainConfig& trial = tried.run;
  const WholePart all = trial.data_source->open_whole(trial.data, Part::train, Log());

  Choices choices(given);
  int64_t records = all.count;
  const OpenParts held = trial.data_source->open(trial.data, {0, 1, 1}, Log());
  if (!held[static_cast<int>(Part::valid)] && trial.schedule.eval_iters > 0 &&
      choices.is_open({"--split", "--test-data-path"})) {
    const int64_t held_out = held_out_of(records);
    records -= held_out;
    if (held_out > 0) choices.add("--split", fmt::format("{},{}", records, held_out));
  }

  const int64_t replicas = trial.mesh.dp;
  const int64_t unit = replicas * given.integer("--micro-batch-size").value_or(1);
  Fit fit{
      .global_batch =
          given.integer("--global-batch-size").value_or(round_up(global_batch_for(records), unit))};
  if (request.earlier) {
    fit = fit_of(Flags(Command::train, *request.earlier));
    fit.micro_batch = std::gcd(fit.micro_batch, std::max<int64_t>(fit.global_batch / replicas, 1));
  } else {
    const FitFreedom freedom{
        .micro_batch = choices.is_open({"--micro-batch-size"}),
        .length = choices.is_open({"--max-padding-length", "--seq-length"}),
        .precision = !request.fp32 && choices.is_open({"--bf16", "--fp16", "--deepspeed"}),
        .recomputation =
            choices.is_open({"--recompute-granularity", "--recompute-activations",
                             "--checkpoint-activations", "--activations-checkpoint-method"}),
        .sharding =
            replicas > 1 && choices.is_open({"--use-distributed-optimizer", "--use-megatron-fsdp",
                                             "--use-torch-fsdp2", "--deepspeed"})};
    fit = fit_to_machine(trial, all, fit.global_batch, freedom, request.machine);
    for (const Part part : {Part::valid, Part::test}) {
      if (!held[static_cast<int>(part)]) continue;
      const WholePart others = trial.data_source->open_whole(trial.data, part, Log());
      for (int64_t number = 0; number < others.count && !fit.leaves_records_out; ++number)
        fit.length = std::max(fit.length, record_length(others.source->sample(number)));
    }
    fit.length = std::min(round_up(fit.length, kLengthStep), trial.schedule.seq_length);
  }
  choose_schedule(choices, given, tried, records, fit.global_batch);
  choices.add("--global-batch-size", fit.global_batch);
  choices.add("--micro-batch-size", fit.micro_batch);
  choices.add("--max-padding-length", fit.length, {"--seq-length"});
  if (fit.bf16 && !request.fp32 && choices.is_open({"--fp16"})) choices.add("--bf16");
  if (fit.split_master) choices.add("--use-precision-aware-optimizer");
  if (fit.recompute) choices.add("--recompute-granularity", "full");
  if (fit.sharding == OptimizerSharding::state) choices.add("--use-distributed-optimizer");
  if (fit.sharding == OptimizerSharding::weights) choices.add("--use-megatron-fsdp");
  if (fit.offload) choices.add("--optimizer-cpu-offload");

  choices.add("--eval-before-training");
  choices.add(
      "--log-style", "compact",
      {"--log-interval", "--log-throughput", "--log-params-norm", "--log-num-zeros-in-grad"});
  choices.add("--save-interval", 200);
  choices.add("--keep-last-checkpoints", 1);
  return choices.words();
}

}  // namespace bevatron

#include "config/schedule_settings.h"

#include <algorithm>
#include <functional>

#include "config/batch_phases.h"
#include "config/flags/value_type.h"
#include "config/instruction_settings.h"
#include "config/validation_batches.h"

namespace bevatron {
namespace {

// A token's key holds its sample number in 39 bits.
constexpr double kMaxSamples = 5e11;
constexpr int64_t kMaxMicrobatchTokens = int64_t{1} << 30;

constexpr std::string_view kFileMicro = "train_micro_batch_size_per_gpu";
constexpr std::string_view kFileGlobal = "train_batch_size";
constexpr std::string_view kFileSteps = "gradient_accumulation_steps";

/// DeepSpeed's rule is batch = micro batch x accumulation steps x replicas.
std::optional<int64_t> micro_batch_from_file(const Flags& flags, const DeepSpeedFile& deepspeed,
                                             int dp) {
  if (const auto micro = deepspeed.integer(kFileMicro)) return micro;
  auto global = deepspeed.integer(kFileGlobal);
  if (!global) return std::nullopt;
  if (flags.has("--global-batch-size")) global = flags.integer("--global-batch-size");
  const int64_t parts = deepspeed.integer(kFileSteps).value_or(1) * dp;
  return *global % parts == 0 ? std::optional(*global / parts) : std::nullopt;
}

void compare_with_file(const RunSchedule& schedule, const Flags& flags,
                       const DeepSpeedFile& deepspeed, int dp, Findings& findings) {
  const auto compare = [&](std::string_view key, std::string_view flag, int64_t used) {
    const int64_t filed = deepspeed.integer(key).value_or(used);
    if (filed == used) return;
    findings.warn("{} is {}, but {} is {}; the flag wins", deepspeed.place(key), filed, flag, used);
  };
  compare(kFileMicro, "--micro-batch-size", schedule.micro_batch);
  compare(kFileGlobal, "--global-batch-size", schedule.global_batch);

  const int64_t steps = schedule.global_batch / (schedule.micro_batch * dp);
  const int64_t filed = deepspeed.integer(kFileSteps).value_or(steps);
  if (filed == steps) return;
  const std::string conflict = fmt::format(
      "{} is {}, but a global batch of {} in microbatches of {} on {} data-parallel ranks takes {}",
      deepspeed.place(kFileSteps), filed, schedule.global_batch, schedule.micro_batch, dp, steps);
  if (flags.has("--micro-batch-size") || flags.has("--global-batch-size")) {
    findings.warn("{}; the flags --micro-batch-size and --global-batch-size win", conflict);
  } else {
    findings.problem("{}; remove one of the three keys", conflict);
  }
}

void take_largest_phase(RunSchedule& schedule, const Flags& flags, Findings& findings) {
  const int64_t largest = std::ranges::max(schedule.phases, {}, &BatchPhase::size).size;
  if (flags.has("--global-batch-size") && schedule.global_batch != largest) {
    findings.problem(
        "--global-batch-size {} is not the largest batch of --step-batch-size-schedule, {}; remove "
        "one of the two",
        schedule.global_batch, largest);
  }
  schedule.global_batch = largest;
}

void decrease_batch(RunSchedule& schedule, int64_t round, Findings& findings) {
  if (schedule.global_batch % round == 0 || schedule.global_batch < round) return;
  schedule.asked_batch = schedule.global_batch;
  schedule.global_batch -= schedule.global_batch % round;
  findings.note("--decrease-batch-size-if-needed: a step has {} samples in place of {}",
                schedule.global_batch, *schedule.asked_batch);
}

/// Returns whether the sizes are known and consistent.
bool read_batch_sizes(RunSchedule& schedule, const Flags& flags, const DeepSpeedFile& deepspeed,
                      int dp, Findings& findings) {
  auto micro = flags.integer("--micro-batch-size");
  if (!micro) micro = micro_batch_from_file(flags, deepspeed, dp);
  if (!micro)
    findings.missing("--micro-batch-size",
                     flags.command() == Command::plan ? "this plan takes 1" : "");
  schedule.micro_batch = micro.value_or(1);
  const int64_t round = schedule.micro_batch * dp;
  const int64_t filed =
      deepspeed.integer(kFileGlobal).value_or(round * deepspeed.integer(kFileSteps).value_or(1));
  schedule.global_batch = flags.integer("--global-batch-size").value_or(filed);
  schedule.phases = read_batch_phases(flags, schedule.seq_length, findings);
  if (!schedule.phases.empty()) {
    take_largest_phase(schedule, flags, findings);
  } else if (flags.has("--decrease-batch-size-if-needed")) {
    decrease_batch(schedule, round, findings);
  }
  if (static_cast<double>(schedule.global_batch) > kMaxBatch) {
    findings.problem("a global batch of {} is above the limit of {}; lower --micro-batch-size",
                     schedule.global_batch, kMaxBatch);
    schedule.global_batch = 1;
    return false;
  }
  if (!micro || flags.is_faulty("--global-batch-size")) return false;
  if (schedule.global_batch % round != 0) {
    findings.problem(
        "{} {} is not a multiple of --micro-batch-size {} x {} data-parallel ranks",
        schedule.phases.empty() ? "--global-batch-size" : "--step-batch-size-schedule's batch of",
        schedule.global_batch, schedule.micro_batch, dp);
    return false;
  }
  compare_with_file(schedule, flags, deepspeed, dp, findings);
  return true;
}

std::optional<BatchRampup> read_rampup(const Flags& flags, const RunSchedule& schedule, int dp,
                                       Findings& findings) {
  const std::vector<std::string> words = flags.list("--rampup-batch-size");
  if (words.empty()) return std::nullopt;
  const BatchRampup ramp{*parse_integer(words[0]), *parse_integer(words[1]),
                         *parse_integer(words[2])};
  const int64_t round = schedule.micro_batch * dp;
  const int64_t growth = schedule.global_batch - ramp.start;
  std::string fault;
  if (flags.has("--train-iters")) {
    fault = "it counts samples, so give --train-samples in place of --train-iters";
  } else if (ramp.start == 0 || ramp.increment == 0) {
    fault = "the start and the increment must be at least 1";
  } else if (growth < 0 || growth % ramp.increment != 0) {
    fault = fmt::format("whole increments must lead from the start to --global-batch-size {}",
                        schedule.global_batch);
  } else if (ramp.start % round != 0 || (growth > 0 && ramp.increment % round != 0)) {
    fault = fmt::format(
        "each size must be a multiple of --micro-batch-size {} x {} data-parallel "
        "ranks",
        schedule.micro_batch, dp);
  } else {
    return ramp;
  }
  findings.problem("--rampup-batch-size {}: {}", flags.text("--rampup-batch-size"), fault);
  return std::nullopt;
}

void read_length(RunSchedule& schedule, const Flags& flags, Findings& findings) {
  findings.at_most_one_of({"--train-iters", "--train-samples"});
  schedule.train_tokens = flags.integer("--train-tokens");
  schedule.eval_interval = *flags.integer("--eval-interval");
  // A whole part is measured whatever the count, and no batches need be laid out for it.
  schedule.eval_iters =
      flags.has("--full-validation") ? 1 : std::max<int64_t>(*flags.integer("--eval-iters"), 0);
  if (flags.has("--train-samples") && !flags.has("--train-iters")) {
    schedule.train_samples = flags.integer("--train-samples");
  } else {
    schedule.train_iters = flags.integer("--train-iters").value_or(0);
    if (!flags.has("--train-iters") && !flags.has("--skip-train") &&
        !flags.is_faulty("--train-samples") && !reads_instructions(flags)) {
      findings.missing("--train-iters", "give it, or --train-samples");
    }
  }

  const auto batch = static_cast<double>(schedule.global_batch);
  const double samples = schedule.train_samples
                             ? static_cast<double>(*schedule.train_samples)
                             : static_cast<double>(*schedule.train_iters) * batch;
  if (samples > kMaxSamples) {
    findings.problem("{} asks for {:.1e} samples, and the limit is {:.0e}",
                     schedule.train_samples ? "--train-samples" : "--train-iters", samples,
                     kMaxSamples);
    schedule.train_samples.reset();
    schedule.train_iters = 0;
    return;
  }
  const int64_t iterations = schedule.total_iterations();
  if (schedule.train_samples && iterations == 0) {
    findings.problem("--train-samples {} is less than one global batch of {}",
                     *schedule.train_samples, schedule.next_step({}).batch_size);
  }
  const int64_t evaluations = iterations / schedule.eval_interval + 1;
  if (static_cast<double>(evaluations) * static_cast<double>(schedule.eval_iters) *
          static_cast<double>(schedule.eval_batch()) >
      kMaxSamples) {
    findings.problem("--eval-iters {} at --eval-interval {} asks for more than {:.0e} samples",
                     schedule.eval_iters, schedule.eval_interval, kMaxSamples);
    schedule.eval_iters = 0;
  }
}

std::optional<Curriculum> read_curriculum(const DeepSpeedFile& deepspeed, int64_t seq_length,
                                          Findings& findings) {
  if (!deepspeed.is_on("curriculum_learning.enabled")) return std::nullopt;
  const std::string block = "curriculum_learning.";
  const std::string inner = block + "schedule_config.";
  const std::string type = deepspeed.text(block + "schedule_type");
  std::vector<std::string> needed{block + "schedule_type", block + "min_difficulty",
                                  block + "max_difficulty"};
  if (type == "fixed_discrete") {
    needed.insert(needed.end(), {inner + "difficulty", inner + "max_step"});
  } else if (!type.empty()) {
    needed.insert(needed.end(), {inner + "total_curriculum_step", inner + "difficulty_step"});
    if (type == "fixed_root") needed.push_back(inner + "root_degree");
  }
  std::erase_if(needed, [&](const std::string& key) { return deepspeed.values().contains(key); });
  for (const std::string& key : needed) {
    findings.problem("{} needs a valid value, since the curriculum is enabled",
                     deepspeed.place(key));
  }
  if (!needed.empty()) return std::nullopt;

  Curriculum curriculum{.min_length = *deepspeed.integer(block + "min_difficulty"),
                        .max_length = *deepspeed.integer(block + "max_difficulty")};
  if (type == "fixed_discrete") {
    std::vector<int64_t>& lengths = curriculum.lengths = deepspeed.integers(inner + "difficulty");
    std::vector<int64_t>& ends = curriculum.last_iterations =
        deepspeed.integers(inner + "max_step");
    if (ends.size() + 1 != lengths.size() ||
        std::ranges::adjacent_find(ends, std::greater_equal{}) != ends.end()) {
      findings.problem("{} must rise, and have one entry fewer than difficulty",
                       deepspeed.place(inner + "max_step"));
      return std::nullopt;
    }
    // DeepSpeed stops looking at the schedule once it has reached max_difficulty.
    const auto top =
        std::ranges::find_if(lengths, [&](auto n) { return n >= curriculum.max_length; });
    if (top != lengths.end()) lengths.erase(top + 1, lengths.end());
  } else {
    curriculum.total_iterations = *deepspeed.integer(inner + "total_curriculum_step");
    curriculum.length_step = *deepspeed.integer(inner + "difficulty_step");
    if (type == "fixed_root") curriculum.root_degree = *deepspeed.real(inner + "root_degree");
  }

  if (curriculum.min_length > curriculum.max_length) {
    findings.problem("{} is {}, which is above max_difficulty {}",
                     deepspeed.place(block + "min_difficulty"), curriculum.min_length,
                     curriculum.max_length);
  } else if (curriculum.length_at(1) == 0) {
    findings.problem("{} is {}, which difficulty_step {} rounds down to 0; raise it",
                     deepspeed.place(block + "min_difficulty"), curriculum.min_length,
                     curriculum.length_step);
  }
  if (seq_length > 0 && curriculum.max_length > seq_length) {
    findings.warn("{} is {}, but --seq-length is {}; the flag wins, and caps the curriculum",
                  deepspeed.place(block + "max_difficulty"), curriculum.max_length, seq_length);
  }
  return curriculum;
}

}  // namespace

RunSchedule read_run_schedule(const Flags& flags, const DeepSpeedFile& deepspeed,
                              int64_t seq_length, int dp, Findings& findings) {
  RunSchedule schedule{.seq_length = seq_length};
  if (read_batch_sizes(schedule, flags, deepspeed, dp, findings)) {
    schedule.rampup = read_rampup(flags, schedule, dp, findings);
  }
  check_microbatch_tokens(schedule.micro_batch, seq_length, findings);
  read_validation_batches(schedule, flags, dp, findings);
  read_length(schedule, flags, findings);
  schedule.curriculum = read_curriculum(deepspeed, seq_length, findings);
  return schedule;
}

void check_interleaving(const RunSchedule& schedule, const MeshShape& mesh, Findings& findings) {
  const int64_t round = schedule.micro_batch * mesh.dp * mesh.pp;
  const auto& ramp = schedule.rampup;
  std::string_view flag = "--global-batch-size";
  int64_t size = schedule.global_batch;
  if (size % round == 0 && ramp) {
    flag = "--rampup-batch-size";
    size = ramp->start % round != 0 ? ramp->start : std::min(ramp->start + ramp->increment, size);
  }
  if (size % round == 0) return;
  findings.problem(
      "an interleaved pipeline needs a microbatch count that is a multiple of its {} "
      "stages, but {} gives a batch of {}; make it a multiple of {}",
      mesh.pp, flag, size, round);
}

void check_batches_ahead(const RunSchedule& schedule, const TrainingState* resumed, int dp,
                         int interleaved_stages, Findings& findings) {
  const int64_t round = schedule.micro_batch * dp;
  if (schedule.global_batch % round != 0) return;  // That is a problem already.
  std::string what =
      fmt::format("--micro-batch-size {} x {} data-parallel ranks", schedule.micro_batch, dp);
  if (interleaved_stages > 1) what += fmt::format(" x {} interleaved stages", interleaved_stages);
  check_batch_phases(schedule, resumed != nullptr ? resumed->progress.samples : 0,
                     round * interleaved_stages, what, findings);
}

void check_microbatch_tokens(int64_t micro_batch, int64_t seq_length, Findings& findings,
                             std::string_view flag) {
  if (micro_batch * seq_length <= kMaxMicrobatchTokens) return;
  findings.problem(
      "{} {} x --seq-length {} is above the {} tokens that a "
      "microbatch may hold; lower one",
      flag, micro_batch, seq_length, kMaxMicrobatchTokens);
}

}  // namespace bevatron

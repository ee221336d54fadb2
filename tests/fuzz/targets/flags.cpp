#include <algorithm>

#include "config/configs.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "fuzz/target.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kRun =
    "--num-layers 4 --hidden-size 96 --num-attention-heads 4 --seq-length 16 --lr 1e-3 --mock-data "
    "--tokenizer-type ByteTokenizer ";

constexpr const char* kWarmingUp =
    "--micro-batch-size 2 --train-iters 10 --lr-warmup-fraction 0.5 --split 98,2,0 --fp16";
constexpr const char* kRamping =
    "--micro-batch-size=1 --global-batch-size 16 --train-samples 1_000 "
    "--rampup-batch-size 4 4 99 --lr-decay-style WSD --lr-wsd-decay-samples 9";
constexpr const char* kPipelined =
    "--micro-batch-size 1 --global-batch-size 8 --train-iters 5 --kv-channels 8 --swiglu "
    "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --rotary-percent 0.5 "
    "--num-layers-per-virtual-pipeline-stage 1 --position-embedding-type rope";
constexpr const char* kWithExperts =
    "--micro-batch-size 1 --train-samples 99 --step-batch-size-schedule 0:4 1K:8 "
    "--num-experts 4 --moe-layer-freq [0]+[1]*3 --expert-model-parallel-size 2";
constexpr const char* kLaidOut =
    "--micro-batch-size 1 --train-iters 5 --context-parallel-size 2 --multi-latent-attention "
    "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et*3|tL";

/// Makes a folder the working one while it lives.
class Visit {
 public:
  explicit Visit(const Path& folder) { std::filesystem::current_path(folder); }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() { std::filesystem::current_path(before_); }

 private:
  Path before_ = std::filesystem::current_path();
};

/// Checks a run of four ranks, and asks its schedules what the trainer would.
void check_run(std::string_view line) {
  const std::vector<std::string_view> words = split_words(line);
  const TrainConfig config = train_config({Command::train, {words.begin(), words.end()}}, 4, {});
  const StepSize first = config.schedule.next_step({});
  require(first.batch_size > 0 && first.seq_length > 0, "a checked run has a step");
  require(std::ranges::min(config.schedule.requested_samples()) >= 0, "no count is negative");
  require(parameter_count(config.model) > 0, "a checked model has parameters");
  require(LrSchedule(config.learning_rate).learning_rate() >= 0, "the rate is a number");
}

/// A byte from 0x80 on and the next stand for a flag of the table, which a fuzzer could not spell.
/// No word keeps a '/' or "..", so every path stays inside the working folder.
std::string as_command_line(std::string_view input) {
  const std::vector<FlagSpec>& table = flag_table();
  std::string line;
  for (size_t at = 0; at < input.size(); ++at) {
    const auto byte = static_cast<unsigned char>(input[at]);
    if (byte >= 0x80 && at + 1 < input.size()) {
      const size_t number = (byte - 0x80U) * 0x100U + static_cast<unsigned char>(input[++at]);
      line += fmt::format(" {} ", table[number % table.size()].name);
    } else if (byte != '/' && byte != 0 && (byte != '.' || !line.ends_with('.'))) {
      line += input[at];
    }
  }
  return line;
}

/// Suggesting a name takes long under instrumentation, so only short lines keep unknown flags.
std::string with_known_flags(const std::string& line) {
  constexpr size_t kShortLine = 12;
  std::string kept;
  for (const std::string_view word : split_words(line)) {
    if (line.size() <= kShortLine || !word.starts_with("--") ||
        find_flag(word.substr(0, word.find('=')), Command::train) != nullptr) {
      kept += fmt::format("{} ", word);
    }
  }
  return kept;
}

}  // namespace

FuzzTarget flags_target(const Path& scratch) {
  const Path folder = scratch / "flags";
  create_folder(folder);
  return {"flags",
          {kWarmingUp, kRamping, kPipelined, kWithExperts, kLaidOut},
          [folder](std::string_view input) {
            const Visit visit(folder);
            check_run(std::string(kRun) + with_known_flags(as_command_line(input)));
          }};
}

FuzzTarget deepspeed_target(const Path& scratch) {
  return {
      "deepspeed",
      {R"({"train_batch_size": 8, /* of all ranks */ "gradient_accumulation_steps": 2,
               "zero_optimization": {"stage": 2}, "gradient_clipping": 1.0,
               "fp16": {"enabled": true, "loss_scale": 0, "initial_scale_power": 12,},
               "curriculum_learning": {"enabled": true, "curriculum_type": "seqlen",
                 "min_difficulty": 8, "max_difficulty": 16, "schedule_type": "fixed_root",
                 "schedule_config": {"total_curriculum_step": 5, "difficulty_step": 8,
                                     "root_degree": 2}}})",
       R"({"train_micro_batch_size_per_gpu": 1, // one at a time
               "curriculum_learning": {"enabled": true, "curriculum_type": "seqlen",
                 "min_difficulty": 4, "max_difficulty": 16, "schedule_type": "fixed_discrete",
                 "schedule_config": {"difficulty": [4, 8, 16], "max_step": [2, 4]}}})"},
      [scratch](std::string_view input) {
        const Visit visit(scratch);
        replace_file("ds.json", input);
        check_run(std::string(kRun) + "--train-iters 10 --deepspeed --deepspeed_config ds.json");
      }};
}

}  // namespace bevatron::test

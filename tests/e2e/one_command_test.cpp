// `bevatron finetune`.

#include <cmath>
#include <regex>

#include "e2e/workspace.h"
#include "launch/shell_words.h"
#include "plan/tuning/recipe.h"

namespace bevatron::test {
namespace {

class OneCommand : public ::testing::Test {
 protected:
  OneCommand() {
    work_.train(
        "base",
        std::string(kLlama) +
            " --save base --save-interval 8 --max-position-embeddings 96 --hidden-dropout 0");
    write_records("sums.jsonl", 60);
  }

  void write_records(const char* name, int count) {
    std::string lines;
    for (int i = 0; i < count; ++i)
      lines += fmt::format(R"({{"prompt": "{} + 1?", "completion": "It is {}."}})"
                           "\n",
                           i, i + 1);
    work_.write(name, lines);
  }

  static std::string tune(std::string_view more) {
    return fmt::format("bevatron finetune base sums.jsonl --sft-template plain --threads 1 {}",
                       more);
  }

  static std::string found(const std::string& text, const char* pattern) {
    std::smatch match;
    return std::regex_search(text, match, std::regex(pattern)) ? match[1].str() : "";
  }

  Workspace work_;
};

TEST_F(OneCommand, LowersTheLossAndLeavesAModelThatLoads) {
  write_records("sums.jsonl", 240);
  const std::string out = work_.succeed(tune("--save out --fp32")).out;
  const std::string after = found(out, R"(validation loss ([\d.]+) after step 58, from)");
  EXPECT_LT(std::stod(after), 0.9 * std::stod(found(out, R"(loss ([\d.]+) before training)")));
  EXPECT_TRUE(mentions(out, {"--split 228,12", "--lr-warmup-fraction 0.05", "step  1/58 | loss",
                             "step 58/58 | loss"}));
  EXPECT_TRUE(exists(work_.path() / "out/config.json"));
  const std::string loaded =
      work_.succeed("bevatron eval --json --load out --train-data sums.jsonl --split 228,12").out;
  EXPECT_NEAR(std::stod(found(loaded, R"("loss": ?([\d.]+))")), std::stod(after), 0.01);
}

TEST_F(OneCommand, ThePrintedCommandIsTheRun) {
  const std::string out = work_.succeed(tune("--save out --metrics-file tuned.jsonl")).out;
  work_.succeed(found(out, "stands for\n  (bevatron train .*)") +
                " --save again --metrics-file again.jsonl");
  expect_same_training(work_.metrics("again"), work_.metrics("tuned"), 0);
}

TEST_F(OneCommand, GoesOnWhenRunAgainEvenOnOtherRanks) {
  work_.succeed(tune("--save whole --fp32 --metrics-file whole.jsonl"));
  const std::string run = "--save out --fp32 --metrics-file parts.jsonl";
  const std::string first = work_.succeed(tune(run + " --exit-interval 5")).out;
  EXPECT_TRUE(mentions(first, {"not finished"}));
  EXPECT_FALSE(exists(work_.path() / "out/config.json"));
  work_.succeed(tune(run + " --nproc 2 --use-megatron-fsdp"));
  expect_same_training(work_.metrics("parts"), work_.metrics("whole"), 1e-4);

  work_.write("out/generation_config.json", "{}");
  const auto finished = work_.snapshot("out");
  work_.succeed(tune(run));
  EXPECT_TRUE(work_.snapshot("out") == finished);
}

TEST_F(OneCommand, EvenOneStepLearns) {
  write_records("sums.jsonl", 3);
  work_.succeed(tune("--save out --epochs 1 --metrics-file one.jsonl"));
  EXPECT_GT(work_.metrics("one").steps.at(0).at("lr"), 0);
}

TEST_F(OneCommand, TheUsersFlagsWin) {
  const std::string line =
      found(work_
                .succeed(tune("--save out --train-iters 2 --lr=0.25 --valid-data sums.jsonl --fp16 "
                              "--lr-warmup-iters 1 --seq-length 40 --global-batch-size 6"))
                .out,
            "stands for\n(.*)");
  EXPECT_TRUE(mentions(line, {"--lr 0.25", "--micro-batch-size "}));
  for (const char* chosen : {"--epochs", "--split", "--bf16", "-fraction", "--max-padding-length"})
    EXPECT_EQ(line.find(chosen), line.npos) << line;
}

TEST_F(OneCommand, ReplacesNothingThatItDidNotMake) {
  work_.succeed(tune("--save out --train-iters 1"));
  work_.succeed("cp -r out other && rm -r other/checkpoints && mkdir other/checkpoints");
  work_.succeed(tune("--save stopped --exit-interval 1") + " && cp out/config.json stopped");
  const auto before = work_.snapshot(".");
  const std::pair<std::string, const char*> refusals[] = {
      {tune("--save other"), "--overwrite"},
      {tune("--save stopped"), "--overwrite"},
      {tune("--save out --train-iters 2"), "--train-iters 1"},
      {tune("--save base --overwrite"), "holds the model that is being tuned"},
      {tune("--save sums.jsonl --overwrite"), "a file"},
      {tune("--save new --load out"), "--load does not go with"},
      {"bevatron finetune base --save new", "name a model and its records"},
      {"bevatron finetune base data_text_document --save new", "bevatron train"}};
  for (const auto& [command, reason] : refusals) {
    const Outcome outcome = work_.run(command);
    EXPECT_EQ(outcome.status, 2) << command;
    EXPECT_TRUE(mentions(outcome.err, {reason})) << command;
  }
  EXPECT_TRUE(work_.snapshot(".") == before);
  work_.succeed(tune("--save other --train-iters 1 --overwrite"));
}

TEST_F(OneCommand, FitsEachNewRunToItsOwnRecords) {
  work_.succeed(tune("--save out --train-iters 1 --overwrite"));
  work_.write("long.jsonl", R"({"prompt": ")" + std::string(80, 'x') + R"(", "completion": "y"})");
  const Outcome again =
      work_.succeed(tune("--save out --train-iters 1 --overwrite --valid-data long.jsonl"));
  EXPECT_TRUE(mentions(again.out, {"--max-padding-length 96"}));
  EXPECT_EQ(again.err.find("dropped"), std::string::npos) << again.err;
}

TEST_F(OneCommand, AnAdapterGoesOnFromExamplesToPreferences) {
  work_.succeed(tune("--save first --lora-rank 4 --lora-alpha 8 --lora-dropout 0.2 --epochs 1"));
  std::string pairs;
  for (int i = 0; i < 20; ++i)
    pairs += fmt::format(R"({{"prompt": "{} + 1?", "chosen": "{}", "rejected": "No."}})"
                         "\n",
                         i, i + 1);
  work_.write("pairs.jsonl", pairs);
  const std::string out =
      work_
          .succeed(
              "bevatron finetune first pairs.jsonl --save second --fp32 --metrics-file dpo.jsonl")
          .out;
  EXPECT_TRUE(mentions(out, {"--lr 2e-04", "loss 0.6931 before training", "accuracies"}));
  EXPECT_NEAR(work_.metrics("dpo").steps.at(0).at("loss"), std::log(2), 1e-6);
  EXPECT_TRUE(exists(work_.path() / "second/adapter_config.json"));
}

TEST_F(OneCommand, SavesMemoryUntilTheRunFits) {
  write_records("sums.jsonl", 200);
  work_.succeed(R"(echo '{"prompt": ")" + std::string(80, 'x') +
                R"(", "completion": "y"}' >> sums.jsonl)");
  TuningRequest request{.words = {"--load", (work_.path() / "base").string(), "--finetune",
                                  "--sft-template", "plain", "--train-data",
                                  (work_.path() / "sums.jsonl").string()}};
  std::vector<std::string> firsts;
  try {
    for (request.machine.memory = 4 << 20; true;
         request.machine.memory = request.machine.memory * 97 / 100) {
      const std::string line = join_for_shell(choose_recipe(request, Log()));
      for (const char* saving :
           {"--micro-batch-size 8", "--micro-batch-size 1", "--recompute", "--bf16", "length 64"}) {
        if (line.find(saving) != line.npos && std::ranges::count(firsts, saving) == 0)
          firsts.emplace_back(saving);
      }
    }
  } catch (const UsageError& error) {
    EXPECT_TRUE(mentions(error.what(), {"not enough memory", "--lora-rank"}));
  }
  EXPECT_EQ(firsts, (std::vector<std::string>{"--micro-batch-size 8", "--micro-batch-size 1",
                                              "--recompute", "--bf16", "length 64"}));
}

}  // namespace
}  // namespace bevatron::test

// DPO, KTO and distillation on every layout. tests/oracles compares them with trl.

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "base/json.h"
#include "base/random.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

/// A starting model, a teacher of another depth, width and family, and records of each kind.
class ObjectiveWorkspace : public Workspace {
 public:
  ObjectiveWorkspace() {
    const std::string begin =
        "--train-iters 1 --eval-iters 0 --save-interval 1 --init-method-std 0.2 --seq-length 48 "
        "--max-position-embeddings 48";
    train("base", fmt::format("{} {} --num-layers 2 --save base", kLlama, begin));
    train("teacher", begin + " --num-layers 3 --hidden-size 16 --save teacher");
    write_records("pairs", 0, 14);
    write_records("valid", 20, 5);
  }

  void write_records(const std::string& name, uint32_t first, uint32_t count) const {
    std::string pairs;
    std::string examples;
    for (uint32_t row = first; row < first + count; ++row) {
      const std::string chosen(1 + random_bits({}, row) % 9, 'y');
      const std::string start = fmt::format(R"({{"prompt": "{}?", )", row * row * row);
      pairs += fmt::format(R"({}"chosen": "{}", "rejected": "no {}"}})", start, chosen, row) + "\n";
      examples += fmt::format(R"({}"completion": "{}"}})", start, chosen) + "\n";
    }
    write(name + ".jsonl", pairs);
    write(name + "_examples.jsonl", examples);
  }

  static std::string tuning(std::string_view name, std::string_view flags) {
    return fmt::format(
        "bevatron train --pretrained-checkpoint base --train-data pairs.jsonl --valid-data "
        "valid.jsonl --sft-template plain --seq-length 48 --micro-batch-size 1 "
        "--global-batch-size 4 --train-iters 5 --keep-last --lr 0.003 --adam-eps 1e-4 "
        "--lr-decay-style constant --eval-iters 1 --threads 1 --metrics-file {}.metrics.jsonl {}",
        name, flags);
  }

  Metrics tune(std::string_view name, std::string_view flags, std::string_view before = "") const {
    succeed(std::string(before) + tuning(name, flags));
    return metrics(fmt::format("{}.metrics", name));
  }

  std::string refusal(std::string_view flags) const {
    const Outcome outcome = run(tuning("refused", flags));
    EXPECT_NE(outcome.status, 0) << flags;
    return outcome.err;
  }
};

constexpr const char* kDistil =
    "--teacher teacher --train-data pairs_examples.jsonl --valid-data valid_examples.jsonl "
    "--distill-beta 0.4 --distill-temperature 2 --distill-next-token-weight 0.3";

/// Rewards begin at zero, where no relative tolerance means anything, and ties then count at
/// random.
void expect_close_tuning(const Metrics& actual, const Metrics& expected) {
  for (const auto lines : {&Metrics::steps, &Metrics::validations}) {
    ASSERT_EQ((actual.*lines).size(), (expected.*lines).size());
    ASSERT_FALSE((expected.*lines).empty());
    for (size_t line = 0; line < (expected.*lines).size(); ++line) {
      for (const auto& [field, wanted] : (expected.*lines)[line]) {
        const double got = (actual.*lines)[line].at(field);
        if (field == "step_seconds" || (std::isnan(got) && std::isnan(wanted))) continue;
        if (field == "rewards~1accuracies" && line == 0) continue;
        EXPECT_NEAR(got, wanted, 1e-4 * std::max(1.0, std::abs(wanted))) << field << " " << line;
      }
    }
  }
}

class Objectives : public testing::TestWithParam<const char*> {};

TEST_P(Objectives, AnyLayoutGivesOneRanksResult) {
  const ObjectiveWorkspace workspace;  // Distillation keeps the model's dropout.
  const Metrics expected = workspace.tune("one", GetParam());
  for (int run = 0;
       const char* layout :
       {"--micro-batch-size 4",
        "--nproc 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
        "--sequence-parallel --make-vocab-size-divisible-by 1",
        "--nproc 4 --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params "
        "--ddp-bucket-size 700 --context-parallel-size 2 --micro-batch-size 2"}) {
    SCOPED_TRACE(layout);
    expect_close_tuning(
        workspace.tune(std::to_string(run++), fmt::format("{} {}", GetParam(), layout)), expected);
  }
}

TEST(Preferences, AResumeKeepsTheRunsBeta) {
  const ObjectiveWorkspace workspace;
  const Metrics expected = workspace.tune("whole", "--dpo-beta 0.5");
  workspace.tune("parts", "--dpo-beta 0.5 --save run --exit-interval 2");
  expect_same_training(workspace.tune("parts", "--load run"), expected, 0);
}

TEST_P(Objectives, ResumingAndTheSimulatedDeviceChangeNoBit) {
  const ObjectiveWorkspace workspace;
  const std::string flags =
      fmt::format("{} --bf16 --nproc 2 --pipeline-model-parallel-size 2", GetParam());
  const Metrics expected = workspace.tune("whole", flags);
  workspace.tune("parts", flags + " --save run --exit-interval 2");
  expect_same_training(workspace.tune("parts", flags + " --save run"), expected, 0);
  expect_same_training(workspace.tune("device", flags, "export BEVATRON_SIMULATED_DEVICE=7; "),
                       expected, 0);
}

INSTANTIATE_TEST_SUITE_P(Each, Objectives,
                         testing::Values("--objective dpo", "--objective kto", kDistil));

TEST(Preferences, TheReferenceIsNeverTakenFromWeightsThatHaveMoved) {
  const ObjectiveWorkspace workspace;
  const Metrics expected = workspace.tune("whole", "--train-iters 3");
  EXPECT_NEAR(expected.steps.at(0).at("loss"), std::numbers::ln2, 1e-5);
  // One step's four pairs, and the five of validation.
  const Outcome first = workspace.succeed(workspace.tuning("parts", "--train-iters 1 --save run"));
  EXPECT_TRUE(mentions(first.out, {"scored 18 answers"}));
  EXPECT_TRUE(mentions(first.out + first.err, {"--objective is dpo"}));

  const std::string longer = "--train-iters 3 --load run --save run ";
  EXPECT_TRUE(mentions(workspace.refusal(longer), {"--reference-model"}));
  EXPECT_TRUE(mentions(workspace.refusal(longer + "--reference-model teacher"), {"other weights"}));
  EXPECT_TRUE(
      mentions(workspace.refusal(longer + "--objective kto --new-data"), {"has --objective dpo"}));
  Metrics parts = workspace.tune("parts", longer + "--reference-model base");
  parts.validations.erase(parts.validations.begin());
  expect_close_tuning(parts, expected);

  for (const char* flags : {"--load run", "--load run --reference-model base --nproc 2"}) {
    const Json result = Json::parse(
        workspace.succeed(fmt::format("bevatron eval --json --valid-data valid.jsonl {}", flags))
            .out);
    EXPECT_EQ(result["records"], 5);
    EXPECT_NEAR(result["rewards/margins"].get<double>(),
                expected.validations.at(0).at("valid_rewards~1margins"), 1e-4);
  }
}

TEST(Preferences, AnAdaptersBaseStaysItsReference) {
  const ObjectiveWorkspace workspace;
  const Metrics expected = workspace.tune("whole", "--lora-rank 2 --train-iters 3");
  workspace.tune("parts", "--lora-rank 2 --train-iters 1 --eval-iters 0 --save run");
  expect_close_tuning(workspace.tune("parts", "--train-iters 3 --load run --save run"), expected);
  EXPECT_GT(expected.validations.at(0).at("valid_rewards~1margins"), 0);
  workspace.tune("student", fmt::format("{} --teacher run --lora-rank 2 --train-iters 1", kDistil));
}

TEST(Preferences, RecordsAndFlagsOfAnotherObjectiveAreRefused) {
  const ObjectiveWorkspace workspace;
  workspace.write("labels.jsonl", R"({"prompt": "p", "completion": "c", "label": 0})");
  workspace.write("half.jsonl", R"({"prompt": "p", "chosen": "c"})");
  workspace.succeed("cat pairs.jsonl pairs_examples.jsonl > mixed.jsonl");
  for (const auto& [flags, message] : std::vector<std::pair<const char*, const char*>>{
           {"--objective next-token", "needs --objective dpo or kto"},
           {"--teacher teacher", "preference record"},
           {"--objective dpo --train-data labels.jsonl", "need --objective kto"},
           {"--objective kto --train-data pairs_examples.jsonl", "KTO reads a label"},
           {"--train-data half.jsonl", "no 'rejected'"},
           {"--train-data mixed.jsonl", "line 15"},
           {"--valid-data valid_examples.jsonl", "DPO reads chosen and rejected"},
           {"--kto-beta 0.3", "--kto-beta does not go with --objective dpo"},
           {"--mtp-num-layers 1", "--mtp-num-layers 0"}}) {
    EXPECT_TRUE(mentions(workspace.refusal(flags), {message})) << flags;
  }
}

TEST(Distillation, TheTeacherIsCheckedAndCounted) {
  const ObjectiveWorkspace workspace;
  const std::string flags = kDistil;
  workspace.tune("run", flags + " --save run --exit-interval 1");
  EXPECT_TRUE(mentions(workspace.refusal(flags + " --load run --save run --teacher base"),
                       {"--teacher base has other weights"}));
  for (const auto& [ids, message] :
       {std::pair{"256", "another tokenizer"}, std::pair{"300", "301 ids"}}) {
    workspace.succeed(fmt::format(
        "bevatron train --mock-data --tokenizer-type NullTokenizer --vocab-size {0} --num-layers 1 "
        "--hidden-size 8 --num-attention-heads 1 --seq-length 48 --max-position-embeddings 48 "
        "--micro-batch-size 1 --train-iters 1 --lr 0 --eval-iters 0 --save-interval 1 --save {0}",
        ids));
    EXPECT_TRUE(mentions(workspace.refusal(flags + " --teacher " + ids), {message}));
  }
  workspace.succeed("bevatron convert --load base --to hf --save exported");
  workspace.tune("from_export", flags + " --teacher exported --exit-interval 1");

  // A model that is its own teacher has nothing to learn from a text, and twice the weights.
  const std::string text = fmt::format(
      "{} --num-layers 2 --pretrained-checkpoint base --max-position-embeddings 48 --train-iters 3 "
      "--lr 0",
      kLlama);
  const Metrics own = workspace.train("own", text + " --teacher base");
  EXPECT_NEAR(own.validations.at(0).at("valid_loss"), 0, 1e-6);
  const auto planned_weights = [&](const std::string& more) {
    std::string command = Workspace::command("plan", text + more + " --json");
    command.replace(command.find("train"), 5, "plan");
    return Json::parse(workspace.succeed(command).out)["stages"][0]["weight_bytes"].get<double>();
  };
  EXPECT_NEAR(planned_weights(" --teacher base") / planned_weights(""), 2, 0.01);
}

}  // namespace
}  // namespace bevatron::test

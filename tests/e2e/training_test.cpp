// Training on one rank as a user sees it: results, precisions, and what goes wrong.

#include <algorithm>
#include <cmath>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(Training, LearnsTheTextAndThenWritesIt) {
  const Workspace workspace;
  const Metrics metrics = workspace.train(
      "run",
      "--train-iters 250 --num-layers 2 --hidden-size 64 --lr 0.005 --micro-batch-size 8 "
      "--hidden-dropout 0 --attention-dropout 0 --eval-interval 250 --save run --save-interval "
      "250");
  EXPECT_NEAR(metrics.steps.front().at("loss"), std::log(257), 0.2);
  EXPECT_LT(metrics.validations.back().at("valid_loss"), 0.7);

  const Outcome text =
      workspace.run("bevatron generate --load run --prompt 'the qu' --tokens 4 --temperature 0");
  EXPECT_EQ(text.out, "the quick \n") << text.err;
  const Outcome json = workspace.run(
      "bevatron generate --load run --prompt 'the qu' --tokens 2 --temperature 0 --json");
  EXPECT_EQ(json.out, "{\"text\": \"ic\", \"token_ids\": [105, 99]}\n");
  const std::string prompting = "bevatron generate --load run --tokens 30 --prompt ";
  EXPECT_TRUE(mentions(workspace.succeed(prompting + std::string(24, 'x') + " --temperature 0").err,
                       {"went on without its start"}));
  const Outcome overlong = workspace.run(prompting + std::string(25, 'x'));
  EXPECT_EQ(overlong.status, 2);
  EXPECT_TRUE(mentions(overlong.err, {"--prompt makes 25 tokens", "only 24"}));
  const Outcome answer =
      workspace.succeed(prompting + std::string(22, 'x') + " --sft-template plain --temperature 0");
  EXPECT_TRUE(mentions(answer.err, {"the answer ends here", "generated 3 tokens"}));

  const auto evaluate = [&](std::string_view flags) {
    const Outcome outcome = workspace.run(
        fmt::format("bevatron eval --load run --data-path data_text_document --json {}", flags));
    const auto tokens = std::filesystem::file_size(workspace / "data_text_document.bin") / 2;
    EXPECT_TRUE(mentions(outcome.out, {fmt::format("\"tokens\": {}}}", tokens - 1)}))
        << outcome.err;
    return std::stod(outcome.out.substr(outcome.out.find(':') + 1));
  };
  const double loss = evaluate("--threads 1 --micro-batch-size 16");
  EXPECT_LT(loss, 0.7);
  EXPECT_NEAR(evaluate("--nproc 4 --pipeline-model-parallel-size 2 --micro-batch-size 7"), loss,
              1e-6);
}

TEST(Training, TwoRunsAreBitIdenticalOnAnyThreadCountAndTheSeedMatters) {
  const Workspace workspace;
  const std::string size = "--hidden-size 128 --ffn-hidden-size 512 --micro-batch-size 8 ";
  const Metrics first = workspace.train("first", size);
  expect_same_training(workspace.train("second", size + "--threads 3"), first, 0);
  EXPECT_NE(workspace.train("third", size + "--seed 1").column("loss"), first.column("loss"));
}

TEST(Training, EveryPrecisionFollowsFp32) {
  const Workspace workspace;
  const std::vector<double> exact = workspace.train("fp32", kLlama).column("loss");
  int runs = 0;
  for (const char* flags :
       {"--bf16", "--fp16 --loss-scale 1024", "--bf16 --fp8-format hybrid",
        "--fp16 --loss-scale 8 --fp8-e4m3",
        "--bf16 --fp8-hybrid --fp8-amax-compute-algo max --fp8-amax-history-len 16 --no-fp8-wgrad",
        ("--bf16 --nproc 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
         "--sequence-parallel --use-distributed-optimizer --fp8-format hybrid")}) {
    const auto losses =
        workspace.train(std::to_string(++runs), fmt::format("{} {}", kLlama, flags)).column("loss");
    ASSERT_EQ(losses.size(), exact.size());
    EXPECT_NE(losses, exact);
    for (size_t i = 0; i < exact.size(); ++i) EXPECT_NEAR(losses[i], exact[i], 0.03) << flags;
  }
}

TEST(Training, Fp16SkipsStepsUntilItsScaleFits) {
  const Metrics metrics = Workspace().train("run", "--fp16 --train-iters 24 --lr-warmup-iters 4");
  const MetricsLine& first = metrics.steps.front();
  EXPECT_EQ(first.at("skipped"), 1);
  EXPECT_EQ(first.at("loss_scale"), 0x1p32);
  EXPECT_TRUE(std::isnan(first.at("grad_norm")));
  const auto applied =
      std::find_if(metrics.steps.begin(), metrics.steps.end(),
                   [](const MetricsLine& step) { return step.at("skipped") == 0; });
  ASSERT_NE(applied, metrics.steps.end());
  EXPECT_EQ(applied->at("lr"), 0);
  EXPECT_EQ(applied->at("consumed_samples"), 8 * applied->at("iteration"));
}

TEST(Training, HopelessOverflowStopsSoonAndNamesATensor) {
  const Workspace workspace;
  EXPECT_TRUE(
      mentions(workspace.failure("--fp16 --initial-loss-scale 4 --init-method-std 3000 "
                                 "--train-iters 1000 --nproc 2 --pipeline-model-parallel-size 2"),
               {"smallest loss scale (1)", "final_norm", "--bf16"}));
  EXPECT_LT(workspace.metrics("failing").steps.size(), 20U);
}

TEST(Training, DivergenceIsAnErrorThatLeavesTheLastCheckpoint) {
  const Workspace workspace;
  EXPECT_TRUE(mentions(workspace.failure("--lr 1e30 --save run --save-interval 1"),
                       {"diverged at iteration 2", "--lr"}));
  EXPECT_EQ(workspace.run("bevatron inspect run").status, 0);
  EXPECT_FALSE(std::filesystem::exists(workspace / "run/iter_0000002"));
}

TEST(Training, AModelTooLargeForMemoryIsRefusedBeforeAnythingIsWritten) {
  const Workspace workspace;
  EXPECT_TRUE(
      mentions(workspace.failure("--hidden-size 65536 --ffn-hidden-size 262144 --num-layers 200 "
                                 "--save run --save-interval 1"),
               {"not enough memory", "TiB", "--hidden-size"}));
  EXPECT_TRUE(
      mentions(workspace.failure("--num-layers 2000 --seq-length 65536 --micro-batch-size 4096 "
                                 "--global-batch-size 4096 --max-position-embeddings 65536"),
               {"not enough memory", "--micro-batch-size"}));
  EXPECT_FALSE(std::filesystem::exists(workspace / "run"));
  EXPECT_FALSE(std::filesystem::exists(workspace / "failing.jsonl"));
}

TEST(Training, BadDataIsNamed) {
  const Workspace workspace;
  EXPECT_TRUE(mentions(workspace.failure("--data-path absent"), {"absent"}));
  EXPECT_TRUE(mentions(workspace.failure("--tokenizer-type NullTokenizer --vocab-size 100"),
                       {"data_text_document.bin", "101"}));
  std::filesystem::resize_file(workspace / "data_text_document.bin", 1000);
  EXPECT_TRUE(mentions(workspace.failure(""), {"data_text_document.bin"}));
}

TEST(Training, ExitDurationSavesAndSkipsTheFinalEvaluation) {
  const Workspace workspace;
  const Metrics metrics = workspace.train(
      "run",
      "--train-iters 1000000 --eval-interval 1000000 --exit-duration-in-mins 0.005 --save run "
      "--save-interval 1000000 --nproc 2");
  EXPECT_TRUE(metrics.validations.empty());
  EXPECT_EQ(std::stoul(contents_of(workspace / "run/latest_checkpointed_iteration.txt")),
            metrics.steps.size());
}

class Curriculum : public ::testing::Test {
 protected:
  /// Lengths 3, 6, 9 and so on, up to 24.
  std::string flags(int zero_stage, std::string_view more = "") const {
    workspace_.write(
        "ds.json", fmt::format(R"({{"zero_optimization": {{"stage": {}}}, "curriculum_learning": {{
        "enabled": true, "curriculum_type": "seqlen", "min_difficulty": 1, "max_difficulty": 24,
        "schedule_type": "fixed_linear",
        "schedule_config": {{"total_curriculum_step": 7, "difficulty_step": 3}}}}}})",
                               zero_stage));
    return fmt::format("--deepspeed --deepspeed_config ds.json --lr-decay-tokens 900 {}", more);
  }

  Workspace workspace_;
};

TEST_F(Curriculum, HoldsUnderEveryLayoutAndAcrossAResume) {
  const Metrics expected = workspace_.train("one", flags(0));
  EXPECT_EQ(expected.column("seq_length"), (std::vector<double>{3, 6, 9, 12, 15, 18, 24, 24}));
  EXPECT_EQ(expected.steps.back().at("consumed_tokens"), 8 * 111);
  expect_same_training(
      workspace_.train("many", flags(1,
                                     "--nproc 8 --tensor-model-parallel-size 2 --sequence-parallel "
                                     "--pipeline-model-parallel-size 2")),
      expected, 1e-4);
  expect_same_training(
      workspace_.train("zero2", flags(2,
                                      "--nproc 4 --tensor-model-parallel-size 2 "
                                      "--checkpoint-activations --partition-activations")),
      expected, 1e-4);
  const std::string saving = flags(0, "--save run --load run --save-interval 99 --exit-interval 5");
  workspace_.train("resumed", saving);
  expect_same_training(workspace_.train("resumed", saving), expected, 0);
}

TEST_F(Curriculum, EvaluationUsesTheFullLength) {
  const std::string frozen = "--lr 0 --eval-interval 1 --nproc 2 --pipeline-model-parallel-size 2";
  const double with =
      workspace_.train("with", flags(0, frozen)).validations.front().at("valid_loss");
  EXPECT_EQ(with, workspace_.train("without", frozen).validations.front().at("valid_loss"));
}

TEST_F(Curriculum, TrainTokensEndsTheRun) {
  EXPECT_EQ(workspace_.train("run", flags(0, "--train-tokens 200")).steps.size(), 4U);
}

}  // namespace
}  // namespace bevatron::test

// Runs that make a mixture of experts of a dense model.

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class Upcycling : public ::testing::Test, protected Workspace {
 protected:
  static constexpr const char* kRun =
      "bevatron train --mock-data --tokenizer-type NullTokenizer --vocab-size 63 --seq-length 16 "
      "--micro-batch-size 2 --global-batch-size 4 --lr 0.01 --eval-iters 0 --train-iters 4 "
      "--hidden-dropout 0 --attention-dropout 0 --threads 1 ";

  void SetUp() override {
    losses("dense",
           "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --ffn-hidden-size 24 --swiglu "
           "--normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
           "--init-method-std 0.2 --save dense --save-interval 4");
  }

  std::vector<double> losses(const std::string& name, const std::string& flags) const {
    succeed(fmt::format("{}{} --metrics-file {}.jsonl", kRun, flags, name));
    return metrics(name).column("loss");
  }

  static std::string upcycling(std::string_view flags) {
    return fmt::format("--load dense --moe-use-upcycling --num-experts 4 {}", flags);
  }

  void expect_refusal(const std::string& flags, const char* reason) const {
    const Outcome outcome = run(kRun + flags);
    EXPECT_EQ(outcome.status, 2) << flags;
    EXPECT_TRUE(mentions(outcome.err, {reason}));
  }
};

TEST_F(Upcycling, StartsAtTheLossOfADenseModelOfAnyFormat) {
  const double dense = losses("on", "--load dense --finetune").front();
  EXPECT_NEAR(losses("native", upcycling("--moe-layer-freq 2")).front(), dense, 1e-6 * dense);
  for (const std::string format : {"hf", "megatron"}) {
    succeed(fmt::format("bevatron convert --load dense --save {0} --to {0}", format));
    EXPECT_NEAR(losses(format, upcycling("--load " + format)).front(), dense, 1e-6 * dense);
  }
}

// A token's two choices are the halves of one MLP, with equal weights. Such a ReLU scales exactly.
TEST_F(Upcycling, SlicesOfAnMlpShareARowOfTheRouter) {
  losses("relu",
         "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --squared-relu "
         "--disable-bias-linear --init-method-std 0.2 --save relu --save-interval 4");
  const double dense = losses("on", "--load relu --finetune").front();
  EXPECT_NEAR(losses("cut", upcycling("--load relu --moe-upcycling-granularity 2")).front(), dense,
              1e-6 * dense);
}

TEST_F(Upcycling, GivesTheSameRunOnAnyLayout) {
  const std::string flags = upcycling(
      "--moe-upcycling-granularity 2 --moe-shared-expert-intermediate-size 8 "
      "--moe-router-score-function sigmoid --moe-router-enable-expert-bias ");
  const std::vector<double> alone = losses("alone", flags);
  const std::vector<double> spread =
      losses("spread", flags +
                           "--nproc 4 --tensor-model-parallel-size 2 --sequence-parallel "
                           "--use-distributed-optimizer");
  const std::vector<double> dealt = losses(
      "dealt", flags + "--nproc 4 --expert-model-parallel-size 2 --pipeline-model-parallel-size 2");
  for (size_t step = 0; step < alone.size(); ++step) {
    EXPECT_NEAR(spread.at(step), alone[step], 1e-5 * alone[step]);
    EXPECT_NEAR(dealt.at(step), alone[step], 1e-5 * alone[step]);
  }
}

TEST_F(Upcycling, TheSameCommandResumesItsRun) {
  const std::string flags = upcycling("--moe-upcycling-granularity 2 --ffn-hidden-size 12 ");
  const std::string saving = flags + "--save run --save-interval 1 ";
  EXPECT_EQ(losses("parts", saving + "--exit-interval 2").size(), 2);
  EXPECT_EQ(losses("parts", saving), losses("whole", flags));
}

TEST_F(Upcycling, WhatDoesNotFitIsRefused) {
  expect_refusal("--load dense --finetune --num-experts 4", "--moe-use-upcycling");
  expect_refusal("--load dense --moe-use-upcycling", "needs --num-experts");
  expect_refusal("--moe-use-upcycling --num-experts 4", "name it with --load");
  expect_refusal(upcycling("--save dense --save-interval 1"), "holds the dense model");
  expect_refusal(upcycling("--moe-upcycling-granularity 5"), "does not divide");
  expect_refusal(upcycling("--moe-upcycling-granularity 3"), "must be a multiple");
  expect_refusal(upcycling("--moe-upcycling-granularity 2 --ffn-hidden-size 8"), "does not fit");
  losses("first", upcycling("--save mixture --save-interval 4"));
  expect_refusal(upcycling("--load mixture"), "has experts already");
}

}  // namespace
}  // namespace bevatron::test

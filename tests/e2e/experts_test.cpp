#include <gtest/gtest.h>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

std::string balanced_mixture() {
  return std::string(kLlama) +
         " --num-experts 8 --moe-ffn-hidden-size 16 --moe-router-score-function sigmoid "
         "--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.02 "
         "--moe-expert-capacity-factor 1.1 "
         "--moe-router-load-balancing-type aux_loss global_aux_loss --moe-aux-loss-coeff 0.01 0.2 "
         "--moe-input-jitter-eps 0.05 --moe-shared-expert-intermediate-size 8 "
         "--moe-shared-expert-gate ";
}

TEST(Mixture, ARunResumesOnOtherExpertLayouts) {
  const Workspace work;
  const Metrics whole = work.train("whole", balanced_mixture());
  const std::string saving =
      balanced_mixture() + "--save saved --load saved --save-interval 2 --exit-interval 2 ";
  work.train("parts",
             saving + "--nproc 4 --expert-model-parallel-size 4 --use-distributed-optimizer");
  work.train("parts",
             saving + "--nproc 4 --expert-model-parallel-size 2 --tensor-model-parallel-size 2");
  work.train("parts",
             saving + "--nproc 4 --expert-model-parallel-size 2 --use-distributed-optimizer");
  expect_same_training(work.train("parts", saving + "--exit-interval 100"), whole, 1e-4);
}

TEST(Mixture, AResumeOnTheSameLayoutRepeatsEveryBit) {
  const Workspace work;
  const std::string flags = balanced_mixture() + "--bf16 --nproc 2 --expert-model-parallel-size 2 ";
  const std::string saving =
      flags + "--save saved --load saved --save-interval 4 --exit-interval 4";
  work.train("parts", saving);
  expect_same_training(work.train("parts", saving + " --exit-interval 100"),
                       work.train("whole", flags), 0);
}

TEST(Mixture, TheSameCommandGoesOnQuietlyOnAnotherExpertLayout) {
  const Workspace work;
  work.train("base", "--num-experts 4 --train-iters 2 --save base --save-interval 2");
  const std::string tuning =
      "--load base --finetune --moe-router-num-groups 2 --moe-router-group-topk 2 --train-iters 4 "
      "--save tuned --save-interval 2 ";
  work.train("parts", tuning + "--exit-interval 2");
  const Outcome resumed = work.succeed(
      Workspace::command("parts", tuning + "--nproc 2 --expert-model-parallel-size 2"));
  EXPECT_EQ(resumed.err, "");
  EXPECT_EQ(work.metrics("parts").column("iteration"), (std::vector<double>{1, 2, 3, 4}));
}

TEST(Mixture, ANewOneTakesADeepSpeedFile) {
  const Workspace work;
  const std::string flags = balanced_mixture() +
                            "--train-iters 3 --moe-router-topk 2 --deepspeed "
                            "--deepspeed_config ds.json ";
  work.write("ds.json", R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1,
                            "zero_optimization": {"stage": 2}})");
  expect_same_training(work.train("four", flags + "--nproc 4 --expert-model-parallel-size 2"),
                       work.train("one", flags), 1e-4);
  EXPECT_TRUE(mentions(work.failure("--num-experts 4 --deepspeed --deepspeed_config ds.json", 2),
                       {"add --moe-router-topk"}));
}

// The saved run's steps change no weight, so each pair of runs starts alike.
TEST(Mixture, FlagsGiveALoadedModelTheRouterOfANewOne) {
  const Workspace work;
  const std::string start = "--num-experts 4 --train-iters 1 --init-method-std 0.3 ";
  const std::string sigmoid = "--moe-router-score-function sigmoid ";
  int number = 0;
  for (const auto& [saved, wanted] : std::vector<std::pair<std::string, std::string>>{
           {sigmoid + "--moe-router-topk 1", sigmoid + "--moe-router-topk 2"},
           {sigmoid, sigmoid + "--moe-router-topk 1"},
           {"--moe-router-pre-softmax", sigmoid},
           {sigmoid + "--moe-router-topk 1",
            "--moe-router-score-function softmax --moe-router-topk 2"}}) {
    const std::string name = fmt::format("run{}", ++number);
    work.train(name,
               fmt::format("{}{} --lr 1e-30 --save {} --save-interval 1", start, saved, name));
    const Metrics loaded =
        work.train(name + "-loaded", fmt::format("{}{} --load {} --finetune", start, wanted, name));
    expect_same_training(loaded, work.train(name + "-new", start + wanted), 1e-6);
  }
}

TEST(Mixture, AnotherBalancingTypeWithoutACoefficientIsPointedOut) {
  const Workspace work;
  const std::string start = "--num-experts 4 --train-iters 1 ";
  work.train("base", start + "--moe-aux-loss-coeff 0.01 --save base --save-interval 1");
  const Outcome outcome = work.succeed(Workspace::command(
      "tuned", start + "--load base --finetune --moe-router-load-balancing-type seq_aux_loss"));
  EXPECT_TRUE(mentions(outcome.err, {"--moe-router-load-balancing-type is not as in base",
                                     "seq_aux_loss has no effect without --moe-aux-loss-coeff"}));
}

TEST(Mixture, AWidthThatLoadedExpertsDoNotHaveIsRefused) {
  const Workspace work;
  const std::string start = "--num-experts 4 --train-iters 1 ";
  work.train("base", start + "--moe-ffn-hidden-size 16 --save base --save-interval 1");
  const std::string tuning = start + "--load base --finetune ";
  EXPECT_TRUE(mentions(work.failure(tuning + "--ffn-hidden-size 64", 2),
                       {"--ffn-hidden-size asks for 64", "has 16", "do not fit"}));
  for (const char* flags :
       {"", "--ffn-hidden-size 16", "--ffn-hidden-size 64 --moe-ffn-hidden-size 16"}) {
    work.train("tuned", tuning + flags);
  }
}

// The cyclic order depends on the number of ranks.
TEST(Mixture, BatchesAreShownForTheRanksThatTheExpertsNeed) {
  const Workspace work;
  const auto shown = [&](std::string_view flags) {
    return work
        .succeed(fmt::format(
            "bevatron batches --data-path data_text_document --tokenizer-type ByteTokenizer "
            "--seq-length 24 --micro-batch-size 1 --global-batch-size 4 --train-iters 8 "
            "--dataloader-type cyclic --num-experts 4 --json {}",
            flags))
        .out;
  };
  EXPECT_EQ(shown("--expert-model-parallel-size 2"), shown("--world-size 2"));
  EXPECT_NE(shown("--world-size 2"), shown(""));
}

TEST(Mixture, NarrowTypesFollowFp32) {
  const Workspace work;
  const std::string flags = "--num-experts 4 --moe-router-topk 4 --moe-aux-loss-coeff 0.01 ";
  const std::vector<double> wide = work.train("fp32", flags).column("loss");
  for (const auto& [name, precision] :
       {std::pair{"bf16", "--bf16"}, {"fp16", "--fp16 --loss-scale 512"}}) {
    const std::vector<double> narrow = work.train(name, flags + precision).column("loss");
    for (size_t step = 0; step < wide.size(); ++step)
      EXPECT_NEAR(narrow.at(step) / wide[step], 1, 0.01) << name;
  }
}

TEST(Mixture, GenerationDropsNothing) {
  const Workspace work;
  work.train("run", balanced_mixture() +
                        "--moe-expert-capacity-factor 0.2 --save saved --save-interval 8");
  const std::string generate = "bevatron generate --load saved --temperature 0 ";
  const std::string start = work.succeed(generate + "--prompt t --tokens 4").out;
  const std::string whole = work.succeed(generate + "--prompt t --tokens 9").out;
  const std::string prompt = start.substr(0, 5);
  EXPECT_EQ(work.succeed(generate + "--tokens 5 --prompt '" + prompt + "'").out, whole);
}

TEST(Mixture, BadFlagsAreRefusedByName) {
  const Workspace work;
  const std::string experts = "--num-experts 4 ";
  for (const auto& [flags, words] : std::vector<std::pair<std::string, std::string>>{
           {"--expert-model-parallel-size 2", "needs a model with experts"},
           {experts + "--expert-model-parallel-size 2", "for example with --nproc 2"},
           {experts + "--expert-model-parallel-size 2 --nproc 3", "for example with --nproc 4"},
           {experts + "--expert-model-parallel-size 4 --tensor-model-parallel-size 2",
            "but there is 1; start more, for example with --nproc 8"},
           {experts + "--expert-model-parallel-size 3 --nproc 3",
            "--num-experts 4 is not a multiple"},
           {experts + "--moe-router-topk 5", "--moe-router-topk is 5, but it must be from 1 to 4"},
           {experts + "--moe-router-topk 1", "add --moe-router-pre-softmax"},
           {experts + "--moe-router-enable-expert-bias", "--moe-router-score-function sigmoid"},
           {experts + "--moe-router-num-groups 3 --moe-router-group-topk 1",
            "--moe-router-num-groups 3"},
           {experts + "--moe-router-num-groups 4 --moe-router-group-topk 1",
            "cannot be chosen from"},
           {experts + "--moe-router-group-topk 1", "--moe-router-num-groups"},
           {experts + "--moe-layer-freq [1]", "lists 1 layers"},
           {experts + "--moe-layer-freq [0,0,0,0]", "gives no layer experts"},
           {experts + "--moe-aux-loss-coeff 0.1 0.2", "give one for each"},
           {experts + "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0.1",
            "must be 0"},
           {experts + "--moe-expert-capacity-factor 0", "would drop every token"},
           {experts + "--moe-apply-probs-on-input", "needs --moe-router-topk 1"},
           {experts + "--moe-shared-expert-gate", "needs --moe-shared-expert-intermediate-size"},
           {experts + "--topk 1", "Megatron-DeepSpeed's experts"},
           {"--num-experts 4096 --num-layers 10000", "experts that a model may have"}}) {
    EXPECT_TRUE(mentions(work.failure(flags, 2), {words})) << flags;
  }
}

}  // namespace
}  // namespace bevatron::test

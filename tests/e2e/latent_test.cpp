// Latent attention and multi-token prediction on the paths of training. tests/oracles compares
// their maths with Megatron's, and tests/train tries many more layouts.

#include <cmath>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kLatentLayers =
    "--position-embedding-type rope --multi-latent-attention --q-lora-rank 12 --kv-lora-rank 10 "
    "--qk-head-dim 6 --qk-pos-emb-head-dim 4 --v-head-dim 5 --qk-layernorm "
    "--rotary-scaling-factor 40 --mscale-all-dim 1 --untie-embeddings-and-output-weights";
constexpr std::string_view kSavedRun = "--save run --load run --save-interval 9 ";

class LatentRuns : public ::testing::Test, protected Workspace {
 protected:
  static std::string with(std::string_view flags) {
    return fmt::format(
        "{} --mtp-num-layers 2 --reset-attention-mask --train-iters 4 --global-batch-size 4 {}",
        kLatentLayers, flags);
  }
  static std::string saving(std::string_view flags) {
    return with(fmt::format("{}{}", kSavedRun, flags));
  }
  Metrics fresh(std::string_view flags) { return train(std::to_string(++runs_), with(flags)); }

 private:
  int runs_ = 0;
};

TEST_F(LatentRuns, ThreadsAndRecomputationChangeNoBit) {
  for (const char* precision : {"", "--bf16"}) {
    const Metrics expected = fresh(precision);
    for (const char* flags : {"--threads 3", "--recompute-activations",
                              "--recompute-granularity full --recompute-num-layers 1"}) {
      SCOPED_TRACE(flags);
      const Metrics actual = fresh(fmt::format("{} {}", precision, flags));
      expect_same_training(actual, expected, 0);
      EXPECT_EQ(actual.column("mtp_2 loss"), expected.column("mtp_2 loss"));
    }
  }
}

TEST_F(LatentRuns, ACheckpointGoesOnInAnotherLayout) {
  const Metrics expected = fresh("");
  for (const char* layout :
       {"--exit-interval 1 --nproc 2 --tensor-model-parallel-size 2",
        "--exit-interval 2 --nproc 4 --tensor-model-parallel-size 2 --sequence-parallel "
        "--pipeline-model-parallel-size 2",
        "--exit-interval 3 --nproc 2 --use-distributed-optimizer", ""}) {
    const Outcome outcome = succeed(command("moved", saving(layout)));
    EXPECT_EQ(outcome.err.find("the flag wins"), std::string::npos) << outcome.err;
  }
  expect_same_training(metrics("moved"), expected, 1e-4);
  EXPECT_TRUE(mentions(succeed("bevatron inspect run").out,
                       {"--multi-latent-attention", "--kv-lora-rank 10", "--mtp-num-layers 2"}));
}

TEST_F(LatentRuns, NarrowTypesStayNearFp32) {
  const Metrics expected = fresh("");
  for (const char* flags : {"--bf16", "--fp16 --loss-scale 1024", "--bf16 --fp8-format hybrid"}) {
    const Metrics actual = fresh(flags);
    for (const char* loss : {"loss", "mtp_1 loss"})
      EXPECT_NEAR(actual.column(loss).back(), expected.column(loss).back(), 0.03) << flags;
  }
  for (const char* loss : {"loss", "mtp_1 loss", "mtp_2 loss"})
    EXPECT_LT(expected.column(loss).back(), expected.column(loss).front() - 0.1) << loss;
}

TEST_F(LatentRuns, TheSimulatedDeviceGivesTheSameBits) {
  const std::string simulated = "export BEVATRON_SIMULATED_DEVICE=7; ";
  succeed(simulated + command("device", saving("")));
  expect_same_training(metrics("device"), fresh(""), 0);
  const std::string generate = "bevatron generate --load run --prompt 'the quick' --tokens 12";
  EXPECT_EQ(succeed(simulated + generate).out, succeed(generate).out);
}

TEST_F(LatentRuns, DetachedModulesLeaveTheDecodersTrainingAsItWas) {
  const Metrics detached = fresh("--clip-grad 0 --mtp-detach-heads");
  const Metrics plain = fresh("--clip-grad 0 --mtp-num-layers 0");
  EXPECT_EQ(detached.column("loss"), plain.column("loss"));
  EXPECT_EQ(detached.validations.back().at("valid_loss"),
            plain.validations.back().at("valid_loss"));
  EXPECT_NE(fresh("--clip-grad 0").column("loss"), plain.column("loss"));
}

TEST_F(LatentRuns, ModulesAreAddedToACheckpointAndDroppedFromIt) {
  const std::string experts =
      "--num-experts 4 --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.01 ";
  const Metrics expected = fresh(experts + "--mtp-num-layers 0");
  train("run", saving(experts + "--mtp-num-layers 0 --exit-interval 1"));
  EXPECT_TRUE(mentions(failure(saving(experts), 2), {"--mtp-num-layers 2", "--no-load-optim"}));
  const Metrics grown = train("run", saving(experts + "--no-load-optim --exit-interval 2"));
  EXPECT_EQ(grown.steps.back().at("loss"), expected.steps[1].at("loss"));
  EXPECT_NEAR(grown.steps.back().at("mtp_2 loss"), std::log(257), 0.2);

  const Outcome shrunk = succeed(command("run", saving(experts + "--mtp-num-layers 0")));
  EXPECT_TRUE(mentions(shrunk.err, {"2 modules", "keep 0"}));
  EXPECT_FALSE(metrics("run").steps.back().contains("mtp_1 loss"));
  EXPECT_EQ(succeed("bevatron inspect run").out.find("--mtp-loss-scaling"), std::string::npos);
}

TEST_F(LatentRuns, NewModulesStartFp8ScalesOfTheirOwn) {
  train("run", saving("--bf16 --fp8-format hybrid --mtp-num-layers 1 --exit-interval 2"));
  const Metrics grown = train("run", saving("--bf16 --fp8-format hybrid --no-load-optim"));
  EXPECT_NEAR(grown.steps.at(2).at("mtp_2 loss"), std::log(257), 0.3);
}

TEST_F(LatentRuns, AnExportForTransformersGoesWithoutTheModules) {
  train("run", fmt::format("{} {} --train-iters 2 --mtp-num-layers 1", kLlama, kSavedRun));
  const Outcome outcome = succeed("bevatron convert --load run --save out --to hf");
  EXPECT_TRUE(mentions(outcome.out + outcome.err, {"multi-token prediction"}));
  const std::string generate = "bevatron generate --prompt the --tokens 12 --load ";
  EXPECT_EQ(succeed(generate + "out").out, succeed(generate + "run").out);
}

TEST_F(LatentRuns, WhatCannotWorkIsRefusedByName) {
  for (const std::string_view flag :
       {"--add-qkv-bias", "--rotary-interleaved", "--use-rope-scaling", "--attention-output-gate",
        "--qk-norm-across-heads", "--softmax-type learnable", "--rotary-percent 0.5",
        "--qk-pos-emb-head-dim 5", "--kv-lora-rank 0", "--mtp-num-layers 65",
        "--num-query-groups 2 --group-query-attention",
        "--position-embedding-type learned_absolute"}) {
    EXPECT_TRUE(mentions(failure(with(flag), 2), {flag.substr(0, flag.find(' '))}));
  }
  EXPECT_TRUE(mentions(failure("--rope-type yarn", 2), {"--position-embedding-type yarn"}));

  train("run", saving("--exit-interval 1"));
  EXPECT_TRUE(mentions(failure(saving("--v-head-dim 6"), 2), {"--v-head-dim", "do not fit"}));
  EXPECT_TRUE(mentions(failure("--load run --finetune --rotary-scaling-factor 80", 2),
                       {"--mscale-all-dim"}));
  train("dense", "--save dense --save-interval 1 --train-iters 1");
  EXPECT_TRUE(mentions(failure("--load dense --finetune --multi-latent-attention", 2),
                       {"--multi-latent-attention", "do not fit"}));
}

}  // namespace
}  // namespace bevatron::test

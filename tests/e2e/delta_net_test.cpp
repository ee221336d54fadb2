// Gated DeltaNet on the paths of training. tests/oracles compares its maths with transformers'.

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kDeltaNetLayers =
    "--swiglu --experimental-attention-variant gated_delta_net --linear-attention-freq 3 "
    "--linear-num-key-heads 4 --linear-num-value-heads 8 --linear-key-head-dim 6 "
    "--linear-value-head-dim 5";

class DeltaNetRuns : public ::testing::Test, protected Workspace {
 protected:
  /// Documents of about 35 tokens, in rows of 75.
  static std::string with(std::string_view flags) {
    return fmt::format(
        "{} --reset-attention-mask --seq-length 75 --max-position-embeddings 75 --train-iters 4 "
        "--global-batch-size 4 {}",
        kDeltaNetLayers, flags);
  }
  Metrics fresh(std::string_view flags) { return train(std::to_string(++runs_), with(flags)); }

 private:
  int runs_ = 0;
};

TEST_F(DeltaNetRuns, ThreadsAndRecomputationChangeNoBit) {
  for (const char* precision : {"", "--bf16"}) {
    const Metrics expected = fresh(precision);
    for (const char* flags : {"--threads 3", "--recompute-activations",
                              "--recompute-granularity full --recompute-num-layers 1"}) {
      SCOPED_TRACE(flags);
      expect_same_training(fresh(fmt::format("{} {}", precision, flags)), expected, 0);
    }
  }
}

TEST_F(DeltaNetRuns, ACheckpointGoesOnInAnotherLayout) {
  const Metrics expected = fresh("");
  for (const char* layout :
       {"--exit-interval 1 --nproc 4 --tensor-model-parallel-size 4",
        "--exit-interval 2 --nproc 4 --tensor-model-parallel-size 2 --sequence-parallel "
        "--pipeline-model-parallel-size 2",
        "--exit-interval 3 --nproc 2 --use-distributed-optimizer", ""}) {
    train("moved", with(fmt::format("--save run --load run --save-interval 9 {}", layout)));
  }
  expect_same_training(metrics("moved"), expected, 1e-4);
  EXPECT_TRUE(mentions(succeed("bevatron inspect run").out,
                       {"--linear-attention-freq", "4 key heads of 6", "8 value heads of 5"}));
}

TEST_F(DeltaNetRuns, NarrowTypesStayNearFp32) {
  const Metrics expected = fresh("");
  for (const char* flags : {"--bf16", "--fp16 --loss-scale 1024", "--bf16 --fp8-format hybrid"}) {
    EXPECT_NEAR(fresh(flags).column("loss").back(), expected.column("loss").back(), 0.03) << flags;
  }
  EXPECT_LT(expected.column("loss").back(), expected.column("loss").front() - 0.2);
}

TEST_F(DeltaNetRuns, TheSimulatedDeviceGivesTheSameBits) {
  const std::string simulated = "export BEVATRON_SIMULATED_DEVICE=7; ";
  succeed(simulated + command("device", with("--save run --save-interval 4")));
  expect_same_training(metrics("device"), fresh(""), 0);
  const std::string generate = "bevatron generate --load run --prompt 'the quick' --tokens 20";
  EXPECT_EQ(succeed(simulated + generate).out, succeed(generate).out);
}

TEST_F(DeltaNetRuns, WhatCannotWorkIsRefusedByName) {
  const auto refusal = [&](const std::string& flags) { return failure(flags, 2); };
  EXPECT_TRUE(mentions(refusal("--swiglu --experimental-attention-variant gated_delta_net"),
                       {"--linear-attention-freq"}));
  EXPECT_TRUE(mentions(refusal("--experimental-attention-variant dsa"), {"dsa"}));
  EXPECT_TRUE(mentions(
      refusal("--experimental-attention-variant gated_delta_net --linear-attention-freq 2"),
      {"--swiglu"}));
  EXPECT_TRUE(
      mentions(refusal(with("--linear-num-value-heads 6")), {"--linear-num-value-heads 6"}));
  EXPECT_TRUE(mentions(refusal(with("--linear-attention-freq [1,0]")), {"2 layers"}));
  EXPECT_TRUE(mentions(refusal(with("--nproc 8 --tensor-model-parallel-size 8")),
                       {"--linear-num-key-heads 4"}));
}

}  // namespace
}  // namespace bevatron::test

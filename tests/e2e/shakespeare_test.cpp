// Whole runs on real text. Each takes about a minute, so all but the first are run on request:
//   build/tests/e2e_tests --gtest_also_run_disabled_tests --gtest_filter='Shakespeare.*'

#include <iostream>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class Shakespeare : public ::testing::Test, protected Workspace {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_SHARED();
    ASSERT_EQ(run(fmt::format("bevatron preprocess --input '{}' --output-prefix data --append-eod "
                              "--tokenizer-type ByteTokenizer --overwrite",
                              shared_path("data/tinyshakespeare.txt").string()))
                  .status,
              0);
  }

  Metrics recipe(std::string_view name, std::string_view precision) const {
    Metrics result = train(
        name,
        fmt::format(
            "--hidden-size 128 --ffn-hidden-size 512 --num-attention-heads 4 --seq-length 64 "
            "--max-position-embeddings 64 --micro-batch-size 12 --global-batch-size 12 "
            "--hidden-dropout 0 --attention-dropout 0 --train-iters 2000 --lr 1e-3 --min-lr 1e-4 "
            "--lr-decay-style cosine --lr-warmup-iters 100 --adam-beta2 0.99 --weight-decay 0.1 "
            "--clip-grad 1 --eval-interval 1000 --eval-iters 100 --threads 2 {}",
            precision));
    std::cout << name << ": validation loss " << final_loss(result) << "\n";
    return result;
  }

  static double final_loss(const Metrics& metrics) {
    return metrics.validations.back().at("valid_loss");
  }
};

TEST_F(Shakespeare, Fp32ReachesPyTorchsLoss) { EXPECT_LE(final_loss(recipe("fp32", "")), 1.90); }

TEST_F(Shakespeare, DISABLED_RunsRepeatAndNarrowTypesEndNearFp32) {
  const Metrics exact = recipe("fp32", "");
  expect_same_training(recipe("again", ""), exact, 0);
  EXPECT_NEAR(final_loss(recipe("bf16", "--bf16")), final_loss(exact), 0.02);
  EXPECT_NEAR(final_loss(recipe("fp16", "--fp16")), final_loss(exact), 0.02);
  EXPECT_NEAR(final_loss(recipe("fp8",
                                "--bf16 --fp8-format hybrid --fp8-amax-history-len 1024 "
                                "--fp8-amax-compute-algo max")),
              final_loss(exact), 0.05);
}

}  // namespace
}  // namespace bevatron::test

// Whole runs on real text.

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

  Metrics recipe(std::string_view name, int iterations, std::string_view precision = "") const {
    Metrics result = train(
        name,
        fmt::format(
            "--hidden-size 128 --ffn-hidden-size 512 --num-attention-heads 4 --seq-length 64 "
            "--max-position-embeddings 64 --micro-batch-size 12 --global-batch-size 12 "
            "--hidden-dropout 0 --attention-dropout 0 --train-iters {} --lr 1e-3 --min-lr 1e-4 "
            "--lr-decay-style cosine --lr-warmup-iters 100 --adam-beta2 0.99 --weight-decay 0.1 "
            "--clip-grad 1 --eval-interval 1000 --eval-iters 100 --threads 2 {}",
            iterations, precision));
    std::cout << name << ": validation loss " << final_loss(result) << "\n";
    return result;
  }

  static double final_loss(const Metrics& metrics) {
    return metrics.validations.back().at("valid_loss");
  }
};

TEST_F(Shakespeare, Fp32ReachesPyTorchsLoss) { EXPECT_LE(final_loss(recipe("fp32", 2000)), 1.90); }

TEST_F(Shakespeare, NarrowTypesEndNearFp32) {
  constexpr int kIterations = 500;
  const double exact = final_loss(recipe("fp32", kIterations));
  EXPECT_LT(exact, 2.4);  // Better than any table of letter pairs, which gets 2.45.
  EXPECT_NEAR(final_loss(recipe("bf16", kIterations, "--bf16")), exact, 0.02);
  EXPECT_NEAR(final_loss(recipe("fp16", kIterations, "--fp16")), exact, 0.02);
  EXPECT_NEAR(final_loss(recipe("fp8", kIterations,
                                "--bf16 --fp8-format hybrid --fp8-amax-history-len 1024 "
                                "--fp8-amax-compute-algo max")),
              exact, 0.05);
}

}  // namespace
}  // namespace bevatron::test

#include "support/messages.h"
#include "support/process.h"

namespace bevatron::test {
namespace {

TEST(Bf16Units, ARunGoesOnWithoutThemWhereOneDnnDeclines) {
  const Outcome outcome = run(
      "ONEDNN_MAX_CPU_ISA=AVX2 bevatron train --mock-data --tokenizer-type NullTokenizer "
      "--vocab-size 100 --num-layers 1 --hidden-size 32 --num-attention-heads 4 --seq-length 32 "
      "--micro-batch-size 2 --lr 0.01 --eval-iters 0 --train-iters 2 --log-interval 1 --bf16 "
      "--device cpu --threads 1");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"device:", "lm loss"}));
  EXPECT_EQ(outcome.out.find("oneDNN"), std::string::npos) << outcome.out;
}

}  // namespace
}  // namespace bevatron::test

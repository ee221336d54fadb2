// The micro batch size is a setting of memory, and must not change what a run on records learns.

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(Averaging, TheGradientOnRecordsDoesNotDependOnTheMicroBatch) {
  const Workspace work;
  std::string records;
  for (int n = 0; n < 8; ++n) {
    records += fmt::format(
        R"({0}{{"instruction": "{1}", "output": "{2}", "question": "{1}", "answer": "{2}"}})",
        n == 0 ? "[" : ",", n, std::string(1 + n * n, static_cast<char>('a' + n)));
  }
  create_folder(work / "qa/set");
  work.write("qa/set/set_QA_train.json", records + "]");
  int runs = 0;
  const auto gradient_norm = [&](std::string_view data, std::string_view more) {
    work.succeed(fmt::format(
        "bevatron train {} --tokenizer-type ByteTokenizer --sft-template plain --num-layers 1 "
        "--hidden-size 8 --num-attention-heads 2 --seq-length 160 --global-batch-size 8 "
        "--train-iters 1 --lr 0.01 --eval-iters 0 --metrics-file {}.jsonl {}",
        data, ++runs, more));
    return work.metrics(std::to_string(runs)).steps.at(0).at("grad_norm");
  };
  for (const char* data : {"--dataset LLama-SFT --train-data qa/set/set_QA_train.json",
                           "--data-folder qa --data-path set --answer-loss-only"}) {
    const double whole = gradient_norm(data, "--micro-batch-size 8");
    EXPECT_NEAR(gradient_norm(data, "--micro-batch-size 1"), whole, 1e-5 * whole) << data;
    const double megatrons =
        gradient_norm(data, "--micro-batch-size 1 --no-calculate-per-token-loss");
    EXPECT_GT(std::abs(megatrons - whole), 1e-2 * whole) << data;
  }
}

}  // namespace
}  // namespace bevatron::test

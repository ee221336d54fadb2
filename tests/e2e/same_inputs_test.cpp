// Ranks that are given different files do not work together.

#include "comm/reserved_port.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class SameInputs : public ::testing::Test, protected Workspace {
 protected:
  static constexpr std::string_view kShort = "--num-layers 1 --train-iters 1 ";

  /// The status that both ranks must end with, and their errors. Either may be the first to say
  /// why.
  Outcome run_pair(const std::string& line, std::string_view first, std::string_view second) const {
    const ReservedPort port;
    const auto rank = [&](int number, std::string_view more) {
      return fmt::format("exec {} --world-size 2 --dist-url tcp://127.0.0.1:{} --rank {} {}", line,
                         port.number(), number, more);
    };
    Process other(rank(1, second), path());
    Outcome outcome = run(rank(0, first));
    const Outcome others = other.finish();
    EXPECT_EQ(others.status, outcome.status);
    outcome.err += others.err;
    return outcome;
  }

  void expect_refusal(const std::string& line, std::string_view first, std::string_view second,
                      std::string_view reason) const {
    const Outcome outcome = run_pair(line, first, second);
    EXPECT_EQ(outcome.status, 1) << second;
    EXPECT_TRUE(mentions(outcome.err, {"rank 1 has other inputs", reason})) << second;
  }

  void make_model(std::string_view name, std::string_view more) const {
    train("made", fmt::format("{} --save {} --save-interval 1 {}", kShort, name, more));
    succeed(fmt::format("bevatron convert --load {0} --save {0}.hf --to hf", name));
  }

  const std::string training = command("pair", kShort);
  const std::string evaluation =
      "bevatron eval --split 99,1 --threads 1 --data-path data_text_document";
};

TEST_F(SameInputs, CopiesServeButOtherDataDoesNot) {
  succeed("cp data_text_document.bin copy.bin && cp data_text_document.idx copy.idx");
  EXPECT_EQ(run_pair(training, "", "--data-path copy").status, 0);
  succeed("tr q z <data_text_document.bin >copy.bin");
  expect_refusal(training, "", "--data-path copy",
                 "the training data: rank 0 has data_text_document, rank 1 has copy");
  make_model("a", "");
  expect_refusal(evaluation + " --load a", "", "--data-path copy", "the validation data");

  write("one.jsonl", R"({"instruction": "1", "output": "x"})");
  write("two.jsonl", R"({"instruction": "2", "output": "x"})");
  expect_refusal(
      "bevatron train --load a --finetune --dataset LLama-SFT --sft-template plain "
      "--epochs 1 --micro-batch-size 1 --lr 0.01",
      "--train-data one.jsonl", "--train-data two.jsonl", "the training data");
}

TEST_F(SameInputs, CopiesServeButOtherCheckpointsDoNot) {
  make_model("a", "");
  make_model("b", "--lr 0.004");
  succeed("cp -r a.hf copy.hf");
  const std::string tuning = training + " --finetune";
  EXPECT_EQ(run_pair(tuning, "--load a.hf", "--load copy.hf").status, 0);
  expect_refusal(tuning, "--load a", "--load b", "the checkpoint");
  expect_refusal(tuning, "--load a.hf", "--load b.hf", "the checkpoint");
  expect_refusal(evaluation, "--load a", "--load b", "the checkpoint");

  succeed(
      R"(sed -i 's/"layer_norm_epsilon": [^,]*/"layer_norm_epsilon": 0.5/' copy.hf/config.json)");
  expect_refusal(tuning, "--load a.hf", "--load copy.hf", "the model's settings");
  expect_refusal(training + " --save-interval 1", "--load a --save a", "--load new --save new",
                 "a checkpoint to start from");
}

}  // namespace
}  // namespace bevatron::test
